"""Keeping a small model on track, for one reply.

It has a pass that may only write a call and, if it writes none, a pass that may only write an
answer. Such a model redoes steps, makes values up, briefs a sub-agent badly and does not know when
to stop. An aid narrows its choice, or vetoes a call, and it then chooses without that tool. No aid
edits a call that the model wrote.
"""

import json
from collections.abc import Callable, Collection
from itertools import takewhile

from retinue.messages import Json, ToolCall, ToolMessage, UserMessage, json_object
from retinue.models.attachments import full_text
from retinue.models.base import ToolSpec, new_call_id
from retinue.models.local import grounding, prompting
from retinue.models.local.grounding import has_identifier, occurs
from retinue.models.local.prompting import Prompt, as_json, opening
from retinue.models.local.request import SteeredRequest

Generate = Callable[[Prompt, bool], tuple[str, bool]]
"""Takes a prompt and whether to show what is written; gives the text and whether it was cut."""
Draft = tuple[str, tuple[ToolCall, ...], bool]
"""A reply's text, its calls, and whether it was cut off."""

AIDS = ("intent", "stopping", "grounding", "briefs")
SHORT = 400
"""Characters of a tool's result that a sub-agent passes on word for word."""


class Steering:
    """Drafts one reply of a small model, with the aids that are turned on."""

    def __init__(
        self, request: SteeredRequest, generate: Generate, without: Collection[str]
    ) -> None:
        self._request = request
        self._generate = generate
        self._aids = set(AIDS) - set(without)
        self._asked = [m for m in request.messages if isinstance(m, UserMessage)]
        since = takewhile(lambda m: not isinstance(m, UserMessage), reversed(request.messages))
        self._results = [message for message in since if isinstance(message, ToolMessage)][::-1]
        self._done = {request.risks.get(r.call.name) for r in self._results if not r.failed}
        """The risks of the calls that have succeeded since the user spoke."""
        self._lacking = ""

    def reply(self) -> Draft:
        request = self._request
        tools = [] if request.answer_only else list(filter(self._is_open, request.tools))
        briefed = [tool for tool in tools if self._writes_brief(tool)]
        give_up = (*self._repeats(), *(opening(tool.name) for tool in briefed))
        has_code = "grounding" in self._aids and has_identifier(self._asked[-1].text)
        insist = [tool.name for tool in tools if has_code and self._may_try_again(tool)]
        while tools:
            prompt = prompting.for_call(request, tools, insist, give_up)
            written, cut = self._generate(prompt, False)
            chosen = next((tool for tool in tools if written.startswith(opening(tool.name))), None)
            if chosen is None:
                break
            arguments = self._brief() if chosen in briefed else self._arguments(written, chosen)
            if arguments is None and not cut and (narrower := self._narrower(chosen, written)):
                prompt = prompting.for_call(request, [narrower], insist, give_up)
                written, cut = self._generate(prompt, False)
                arguments = self._arguments(written, chosen)
            if arguments is not None:
                return "", (ToolCall(new_call_id(), chosen.name, as_json(arguments)),), False
            if cut and _written_arguments(written) is None:
                partial = written.removeprefix(opening(chosen.name))
                return "", (ToolCall(new_call_id(), chosen.name, partial),), True
            tools.remove(chosen)
            if self._lacking:  # A missing fact is to be looked up, not got round by another deed.
                lookups = [tool for tool in tools if request.risks.get(tool.name) == "none"]
                tools = lookups or [t for t in tools if request.risks.get(t.name) != "high"]
        return self._answer()

    def _is_open(self, tool: ToolSpec) -> bool:
        own = [result for result in self._results if result.call.name == tool.name]
        if "stopping" in self._aids:
            if sum(result.failed for result in own) >= 2:
                return False
            if self._writes_brief(tool) and (own or "high" in self._done):
                return False  # The brief would be the same again, or the deed is done.
        risk = self._request.risks.get(tool.name)
        if "intent" not in self._aids or self._request.delegated or risk == "none":
            return True
        return not ((risk == "high" or "none" in self._done) and self._only_asks())

    def _only_asks(self) -> bool:
        """Whether the user only asks for information, as the model judges it.

        Put alone, this is a question that the model gets right. The message keeps the answer.
        """
        memo = vars(self._asked[-1])
        if "only_asks" not in memo:
            said = " ".join(message.text[-1000:] for message in self._asked[-2:])
            memo["only_asks"] = (
                "information" in self._generate(prompting.for_intent(said), False)[0]
            )
        return bool(memo["only_asks"])

    def _writes_brief(self, tool: ToolSpec) -> bool:
        names = list(tool.parameters.get("properties", ()))
        return "briefs" in self._aids and tool.name in self._request.agents and names == ["context"]

    def _brief(self) -> Json:
        """Build a sub-agent's brief from the user's request and what has been found.

        That is better than any that the model would write.
        """
        asked = [full_text(message) for message in self._asked[-2:]]
        found = [f"{result.call.name} found: {full_text(result)}" for result in self._results]
        return {"context": "\n".join([*asked, *found])}

    def _repeats(self) -> tuple[str, ...]:
        """How a call starts if it redoes one: the same tool on the same first argument or, where
        that call failed, on all the same arguments."""
        starts = []
        for result in self._results if "stopping" in self._aids else ():
            given = list((json_object(result.call.arguments) or {}).items())
            same = as_json(dict(given if result.failed else given[:1]))[:-1]
            starts += [opening(result.call.name) + same + end for end in ",}"]
        return tuple(starts)

    def _arguments(self, written: str, tool: ToolSpec) -> Json | None:
        """Return a written call's arguments, or None if the call is vetoed."""
        arguments = _written_arguments(written)
        if arguments is None or written.startswith(self._repeats()):
            return None
        has_acted = "high" in self._done and self._request.risks.get(tool.name) == "high"
        if "stopping" in self._aids and has_acted and not self._has_new_subject(arguments):
            return None
        if "grounding" in self._aids and (
            made_up := grounding.made_up(arguments, tool, self._request)
        ):
            if self._request.risks.get(tool.name) == "high" or not self._results:
                missing = made_up[0].replace("_", " ")
                self._lacking = (
                    self._lacking or f"{tool.name} needs the {missing}, which was not given"
                )
            return None
        return arguments

    def _may_try_again(self, tool: ToolSpec) -> bool:
        """Whether a tool gets another try after a veto.

        An effect does not: with an argument left out, it would act on that one's default.
        """
        return self._request.risks.get(tool.name) == "none" or tool.name in self._request.agents

    def _narrower(self, tool: ToolSpec, written: str) -> ToolSpec | None:
        """The tool for one more try after a veto. It lacks the options that were made up, and a
        look-up that bent the user's names can only copy them."""
        repeats = written.startswith(self._repeats())
        if repeats or "grounding" not in self._aids or not self._may_try_again(tool):
            return None
        made_up = set(grounding.made_up(_written_arguments(written) or {}, tool, self._request))
        if options := made_up - set(tool.parameters.get("required", ())):
            tool = grounding.without(options, tool)
            if options == made_up:
                return tool
        is_lookup = self._request.risks.get(tool.name) == "none"
        return grounding.with_names_of(self._asked[-1].text, tool) if is_lookup else None

    def _has_new_subject(self, arguments: Json) -> bool:
        """Whether the first argument is one that the user named, and no high-risk call has had."""
        high = {name for name, risk in self._request.risks.items() if risk == "high"}
        used = " ".join(r.call.arguments for r in self._results if r.call.name in high)
        subject = str(next(iter(arguments.values()), ""))
        return occurs(subject, self._asked[-1].text) and not occurs(subject, used)

    def _answer(self) -> Draft:
        request = self._request
        lacking = "" if "high" in self._done or request.output else self._lacking
        if lacking and request.delegated and not self._done:  # Or it would claim to have done it.
            return f"Nothing was changed: {lacking}.", (), False
        if lacking and "intent" in self._aids and self._only_asks():
            lacking = ""
        text, cut = self._generate(prompting.for_answer(request, lacking), True)
        if "briefs" in self._aids and request.delegated and not request.output:
            # Its own words often lose or bend the very fact that its caller needs.
            results = [result for result in self._results if not result.failed] or self._results
            kept = [result.text for result in results[-3:] if len(result.text) <= SHORT]
            text = "\n".join([*kept, text.strip()])
        return text.strip(), (), cut


def _written_arguments(written: str) -> Json | None:
    """Parse the arguments of the call that the model wrote.

    None if it wrote no call, or did not finish it.
    """
    try:
        arguments: Json = json.loads(written.removeprefix(prompting.OPEN))[0]["arguments"]
    except ValueError, LookupError:
        return None
    return arguments
