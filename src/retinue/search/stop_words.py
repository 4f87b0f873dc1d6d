"""Words of a request that say nothing of its subject."""

_ENGLISH = """
a about after again all already also always am an and another any anyone anything are as at be
because been before being both but by can cannot could d did didn do does doesn doing don each
even ever every everything few for from get gets getting give go goes going got had has have having
he help her here him his how i if in into is isn it its just keep keeps know let like ll look lot
m make makes many may me might more most much must my need needs no nobody not now of off on once
one only onto or other our ours out over own please re really s same she should so some someone
something still such t take tell than that the their them then there these they thing things this
those through to too try turn under until up us use using ve very want wants was way we were what
when where whether which while who why will with without would yet you your
"""
_FRENCH = """
à ai aide au aux avec c ça ce ces cette comment d dans de des dois du elle en est et faire il j je
l la le les leur ma mais me mes moi mon n ne nos notre nous ou par pas peux plus pour qu que qui
sa sans se ses son sont sur tu un une veux voudrais vos votre vous
"""
_SPANISH_GERMAN_ITALIAN = """
al che como con das del della dem den der di ein eine einen el für ich ist las los mein meine mi
mit nicht para per por quiero una und uno von wie zu
"""

STOP_WORDS = frozenset(f"{_ENGLISH}{_FRENCH}{_SPANISH_GERMAN_ITALIAN}".split())
