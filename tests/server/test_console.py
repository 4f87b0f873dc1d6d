"""The web console, in Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.folders import PAYMENT, PURCHASE, cli, example, ledger, markdown, write
from support.listeners import TOKEN, listening
from support.server import Raw

from retinue.testing import call

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def shop(tmp_path, server, monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    server.scripts = dict(PURCHASE)
    odd = markdown(name=json.dumps(HOSTILE), description=json.dumps(HOSTILE))
    return write(example("purchase", tmp_path), {"skills/odd/SKILL.md": odd})


@pytest.fixture
def page(shop):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    with listening("serve", cwd=shop) as lines, sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("dialog", faults.append)
        expect.set_options(timeout=20_000)
        page.goto(lines[-1].split()[-1])
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        yield page
        assert not faults and page.locator("img").count() == 0


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_payment_is_edited_and_approved(page, shop):
    send(page, "Buy a desk lamp")
    expect(page.locator(".call")).to_have_count(5)
    page.reload()
    page.get_by_label("Arguments").fill(json.dumps(PAYMENT | {"price": 20}))
    page.get_by_role("button", name="Approve").dblclick()
    expect(page.locator(".reply")).to_contain_text("Paid 20.00")
    assert ledger(shop) == [PAYMENT | {"price": 20}]
    page.get_by_role("button", name="find-product").click()
    expect(page.locator("dialog")).to_contain_text("24.9")


def test_a_reload_in_mid_stream_loses_nothing(page, server):
    chunk = json.dumps({"choices": [{"index": 0, "delta": {"content": "So far, so"}}]})
    server.scripts = {"": [Raw([f"data: {chunk}\n\n".encode()], stall=40)]}
    send(page, "Talk")
    expect(page.locator(".writing")).to_have_text("So far, so")
    page.reload()
    expect(page.locator(".writing")).to_have_text("So far, so")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("header .pill")).to_have_text("cancelled")


def test_markup_stays_text_and_a_command_lines_session_shows_up(page, shop, server):
    answer = f"**Bold** {HOSTILE} ![a](http://127.0.0.1:1/a.png) [b](javascript:alert(1))"
    server.scripts["purchase assistant"] = [
        call("marketplace", product="x"),
        call("payment", **PAYMENT),
        answer,
    ]
    server.scripts["Look the product up"] = [HOSTILE]
    cli("run", "--trust", HOSTILE, cwd=shop, status=3)
    page.get_by_role("link", name="Inbox").click()
    page.get_by_role("button", name="Deny").click()
    page.locator("#sessions a").click()
    expect(page.locator(".reply")).to_contain_text(HOSTILE)
    assert page.locator(".reply strong").count() == 1
    assert page.locator("img, a[href^=javascript]").count() == 0
    page.get_by_role("button", name="marketplace").click()
    expect(page.locator("dialog pre").last).to_have_text(HOSTILE)
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Team").click()
    expect(page.locator("section", has_text=HOSTILE)).to_have_count(1)


def test_a_session_whose_id_needs_escaping_is_opened_and_approved(page, shop):
    cli("run", "--trust", "--session", "a %2F?#/events", "Odd one", cwd=shop, status=3)
    cli("run", "--trust", "--session", "team/42", "Typed one", cwd=shop, status=3)
    page.locator("#sessions a", has_text="Odd one").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".reply")).to_contain_text("Paid 24.90")
    page.goto(page.url.partition("#")[0] + "#/sessions/team/42")
    expect(page.locator("main h2")).to_have_text("Typed one")


def test_earlier_turns_are_shown_on_request(page, server):
    replies = [f"Reply {n}." for n in range(22)]
    server.scripts = {"": replies}
    for reply in replies:
        send(page, "Next")
        expect(page.locator(".reply").last).to_have_text(reply)
    page.reload()
    expect(page.locator(".reply")).to_have_text(replies[2:])
    earlier = page.get_by_role("button", name="Show earlier turns")
    earlier.click()
    expect(page.locator(".reply")).to_have_text(replies)
    expect(earlier).to_be_hidden()
