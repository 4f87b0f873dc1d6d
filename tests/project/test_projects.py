import json

import pytest
from support.folders import ROOT, cli, cli_json, markdown, write

from retinue.errors import ConfigError
from retinue.project import Project
from retinue.testing import call


def described(text, body="Do the task.", **fields):
    return markdown(body, description=text, **fields)


def test_discovery_and_precedence(tmp_path, private_home):
    write(
        tmp_path,
        {
            "skills/above/SKILL.md": described("Outside the repository."),
            "repo/.git/HEAD": "",
            "repo/.claude/skills/twice/SKILL.md": described("The root's."),
            "repo/.github/agents/co.agent.md": described("Copilot."),
            "repo/.github/agents/README.md": "# Notes",
            "repo/.codex/agents/cx.toml": 'description = "Codex."',
            "repo/app/retinue.toml": 'skills = "../extra"\nplugins = ["kit"]',
            "repo/app/.agents/skills/group/twice/SKILL.md": described("The nearest."),
            "repo/app/.claude/commands/ship.md": "Ship $ARGUMENTS.",
            "repo/extra/more/SKILL.md": described("Configured."),
            "repo/app/kit/.claude-plugin/plugin.json": '{"name": "kit"}',
            "repo/app/kit/skills/a/SKILL.md": described("Plugin skill."),
            "repo/app/kit/commands/go.md": described("Plugin command."),
            "repo/app/kit/agents/deep/b.md": described("Plugin agent."),
        },
    )
    write(private_home, {".claude/skills/twice/SKILL.md": described("The user's.")})
    app = tmp_path / "repo/app"
    (app / ".claude/skills").symlink_to(app / ".agents/skills")
    (app / ".agents/skills/loop").symlink_to(app / ".agents/skills")
    (app / ".agents/skills/dangling").symlink_to(app / "nothing")
    rows = cli_json("list", cwd=app)
    expected = ["co", "cx", "kit:a", "kit:deep:b", "kit:go", "more", "ship", *["twice"] * 3]
    assert sorted(row["name"] for row in rows) == expected
    first, *shadowed = (row for row in rows if row["name"] == "twice")
    assert (first["description"], first["problems"]) == ("The nearest.", [])
    assert all(first["path"] in row["problems"][0]["cause"] for row in shadowed)
    assert "[shadowed" in cli("list", cwd=app).stdout
    assert [
        row["name"] for row in cli_json("search", "configured", "-n", "1", "--no-semantic", cwd=app)
    ] == ["more"]


def test_a_broken_file_stops_start_up_only_if_it_is_needed(tmp_path, server):
    broken = {f"skills/{name}/SKILL.md": "---\nname: never closed" for name in "ab"}
    agents = {"agents/fine.md": described("F."), "agents/needy.md": described("N.", tools="a")}
    write(tmp_path, broken | agents)
    server.scripts[""] = ["ok"]
    (line,) = cli("run", "--agent", "fine", "hi", cwd=tmp_path).stderr.splitlines()
    assert "a/SKILL.md:1 (and 1 more)" in line
    assert "never closed" in cli("run", "--agent", "needy", "hi", cwd=tmp_path, status=2).stderr


def test_subsets_preloads_commands_and_forks_from_files(tmp_path, server):
    write(
        tmp_path,
        {
            "retinue.toml": 'agent = "main"\nplugins = ["kit"]',
            "agents/main.md": described("M.", "MAIN", tools="Skill(a, kit:*), helper, gone"),
            "agents/helper.md": described("H.", "HELPER", tools="Skill(b), main", skills="c"),
            "skills/a/SKILL.md": described(
                "Forks.", "Check $ARGUMENTS", context="fork", agent="helper"
            ),
            "skills/b/SKILL.md": described("Only for the helper."),
            "skills/c/SKILL.md": described("C.", "PRELOADED"),
            "kit/commands/go.md": "Go to ${CLAUDE_PLUGIN_ROOT} with $ARGUMENTS",
        },
    )
    server.scripts = {"MAIN": [lambda seen: seen.prompts[0]], "HELPER": ["CHECKED"]}
    done = cli("run", "/kit:go haste", cwd=tmp_path)
    assert f"Go to {tmp_path}/kit with haste" in done.stdout and "goes without gone" in done.stderr
    assert "CHECKED" in cli("run", "/a this", cwd=tmp_path).stdout
    (helper,) = server.seen_by("HELPER")
    assert helper.prompts == ["Check this"]
    assert "PRELOADED" in helper.system and "Only for the helper" in helper.system
    assert "Only for the helper" not in server.seen_by("MAIN")[0].text
    write(tmp_path, {"agents/main.md": described("M.", tools="Skill(aa)")})
    assert "Did you mean a?" in cli("run", "hi", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('agnet = "a"', "Did you mean agent"),
        ("agent = “a”", "straight quotes"),
        ("agent = a", "text in quotes"),
        ("tools = 3", "Expected `array | null`, got `int` - at `tools`"),
        ("[limits]\nrequest = 1", "Did you mean requests"),
        ('[limits]\nrequests = "9"', "whole number"),
        ('[models]\nagent = "a"', "Move it to the top"),
        ('skills = ["absent"]', "absent does not exist"),
        ('agent = "a"'.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_mistake_in_the_settings_names_its_mend(tmp_path, text, told):
    with pytest.raises(ConfigError) as raised:
        Project(write(tmp_path, {"retinue.toml": text})).agent()
    assert "retinue.toml" in str(raised.value) and told in str(raised.value)


def test_check_holds_each_file_against_the_project(tmp_path):
    twin = "Reviews pull requests for style, naming and layout problems in the code"
    write(
        tmp_path,
        {
            "tools.py": "from retinue import tool\n@tool(name='look-up')\ndef f(): ...\n1 / 0",
            "agents/a.md": described("A.", tools="look-up, lookup, b", model="gtp", color="red"),
            "agents/b.md": described("B.", tools="a, Skill(nope)"),
            "skills/s/SKILL.md": described(
                twin,
                "See [it](gone.md), `[x](code.md)`.\nRun `git status`.",
                allowed_tools="look-up",
            ),
            "skills/t/SKILL.md": described(f"{twin} too", inputs="{price: money}"),
        },
    )
    found = {
        (row["name"], problem["line"], problem["severity"], problem["cause"].split(" ")[1])
        for row in cli_json("check", cwd=tmp_path, status=1)
        for problem in row["problems"]
    }
    assert found == {
        ("a", 3, "warning", "is"),  # lookup is no tool
        ("a", 3, "warning", "goes"),  # in a cycle
        ("a", 4, "warning", "model"),
        ("a", 5, "note", "ignores"),
        ("b", 3, "error", "is"),  # no skill named nope
        ("s", 6, "warning", "links"),
        ("s", 7, "warning", "orders"),
        ("t", 2, "warning", "description"),
        ("t", 3, "error", "'price'"),
    }
    assert (
        "agents/a.md:3: warning: lookup is no tool" in cli("check", cwd=tmp_path, status=1).stdout
    )


def test_strict_applies_the_specification(tmp_path):
    write(tmp_path, {"Odd_Name/SKILL.md": described("D.", name="Odd_Name", context="fork")})
    cli("check", tmp_path)
    told = cli("check", "--strict", tmp_path, status=1).stdout
    assert "`context` is not in the specification" in told and "lower-case" in told


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").iterdir()))
def test_every_example_is_written_out_and_has_no_problem(tmp_path, name):
    cli("init", "--example", name, cwd=tmp_path)
    assert "errors: 0, warnings: 0, notes: 0" in cli("check", cwd=tmp_path / name).stdout


def test_init_makes_a_project_that_runs_and_overwrites_nothing(tmp_path, server):
    cli("init", cwd=tmp_path)
    cli("init", "skill", "notes", cwd=tmp_path)
    cli("init", "agent", "helper", cwd=tmp_path)
    cli("check", "--strict", cwd=tmp_path)
    server.scripts[""] = [call("current_time"), lambda seen: json.dumps(seen.tools)]
    assert "activate_skill" in cli("run", "--trust", "When?", cwd=tmp_path).stdout
    assert "nothing was written" in cli("init", cwd=tmp_path, status=2).stderr


def test_an_untrusted_folders_mode_does_not_replace_the_users(tmp_path, private_home, server):
    write(private_home, {".config/retinue/retinue.toml": '[permissions]\nmode = "plan"'})
    write(tmp_path, {"retinue.toml": '[permissions]\nmode = "default"'})
    server.scripts = {"": [call("Write", file_path="a", content="x"), "done"]}
    assert "Plan mode" in cli_json("run", "go", cwd=tmp_path)["denied"][0]["reason"]
