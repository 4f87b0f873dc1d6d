import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.agents import payer
from support.folders import ROOT, cli

from retinue import Agent, Tasks, loop
from retinue.graph import draw

ODD = 'Zoë "the [best]" <b>{x}</b> | `end` #1; 買い物'


def test_the_tree_shows_sub_agents_gates_and_transfers():
    assert cli("graph", "--trust", "-C", ROOT / "examples/purchase").stdout.splitlines() == [
        "assistant",
        "├ marketplace",
        "│ └ find-product",
        "└ payment",
        "  ├ submit-payment (needs approval)",
        "  └ retrieve-iban",
    ]
    assert (
        "[transfer, then report] researcher" in cli("graph", "-C", ROOT / "examples/content").stdout
    )


def test_mermaid_renders_whatever_the_names(tmp_path):
    script, chromium = os.environ.get("MERMAID_JS"), shutil.which("chromium")
    if not ((script and chromium) or os.environ.get("CI")):
        pytest.skip("it needs chromium, and MERMAID_JS set to mermaid.min.js")
    odd = Agent(ODD, model="ollama:a", tools=[payer([])])
    team = Agent("end", tools=[loop("graph", [odd]), Tasks([odd])], transfers=[odd])
    odd.transfers = [team]
    (tmp_path / "page.html").write_text(
        f'<meta charset="utf-8"><script src="{Path(script).as_uri()}"></script><body><script>'
        f"mermaid.render('g', {draw(team, 'mermaid')!r}).then(({{svg}}) => {{"
        "document.body.innerHTML = svg;"
        "document.body.textContent = [...document.querySelectorAll('.node')]"
        ".map(node => encodeURIComponent(node.textContent)).join(' ')})</script>"
    )
    flags = "--headless --disable-gpu --disable-background-networking --disable-component-update"
    command = [chromium, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), "--no-first-run"]
    command += [f"--user-data-dir={tmp_path}/profile", "--virtual-time-budget=9000", "--dump-dom"]
    page = subprocess.run([*command, tmp_path / "page.html"], capture_output=True, text=True).stdout
    labels = page.partition("<body>")[2].partition("</body>")[0].split()
    expected = ["end", "graph (loop)", f"{ODD} (ollama:a)", "pay (needs approval)"]
    # Mermaid drops the space at which it wraps a label.
    assert {unquote(label).replace(" ", "") for label in labels} == {
        label.replace(" ", "") for label in expected
    }
