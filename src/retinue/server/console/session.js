// One session. Its stream brings the text that is being written, and says when to look again.

import {
  button, composer, dollars, get, h, pathOf, pill, post, request, requestCard, sync, tokens,
} from "./parts.js";

const MOST_CALLS = 300;
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function sessionPage(main, id, signal) {
  const path = pathOf(id);
  const head = h("header"), turns = h("div"), requests = h("div");
  const writing = h("p", { className: "writing" });
  const stop = button("Stop", () => post(`${path}/cancel`));
  const resume = button("Resume", () => post(`${path}/resume`));
  const earlier = h("div"), more = button("Show earlier turns", showEarlier);
  main.replaceChildren(head, more, earlier, turns, writing, requests, composer(`${path}/messages`, () => {}));
  let stale = false, written = false, status, hidden = Infinity, above = 0;

  // The latest turns are drawn again as they change. Those above them are fetched once.
  async function showEarlier() {
    const view = await get(`${path}?before=${hidden + 1}`);
    earlier.prepend(...view.turns.map((turn) => turnPart(path, turn)));
    hidden = view.earlier;
    more.hidden = !hidden;
  }

  async function draw() {
    const replaces = written;
    const view = await get(path);
    const follows = !status || innerHeight + scrollY > document.body.scrollHeight - 80;
    status = view.status;
    const atRest = !["running", "queued", "interrupted"].includes(status);
    head.replaceChildren(...[
      h("h2", {}, view.info.title), pill(status),
      h("small", {}, `${tokens(view.usage)}, ${dollars(view.usage.cost)}`),
      ["running", "queued", "paused"].includes(status) && stop,
      (["interrupted", "failed"].includes(status) || (status === "paused" && view.error)) && resume,
    ].filter(Boolean));
    for (const call of atRest ? view.turns.flatMap((turn) => turn.calls) : []) {
      if (call.status === "running") call.status = "waiting";
    }
    if (view.earlier !== above || hidden === Infinity) {
      earlier.replaceChildren();
      hidden = above = view.earlier;
      more.hidden = !hidden;
    }
    sync(turns, view.turns, (turn) => JSON.stringify(turn), (turn) => turnPart(path, turn));
    sync(requests, view.pending, (asked) => asked.id, (asked) => requestCard(id, asked));
    if (replaces && written) writing.textContent = "";
    if (follows) scrollTo(0, document.body.scrollHeight);
    return view.seq;
  }

  function take(event) {
    const own = !event.path.includes("/");
    if (own && event.type === "TextDelta") {
      if (written) writing.textContent = "";
      written = false;
      writing.append(event.text);
    } else if (own && ["ModelReplied", "Retrying", "TurnFinished"].includes(event.type)) {
      written = true;
    }
    stale ||= !event.type.endsWith("Delta");
  }

  follow(path, await draw(), signal, take, () => (writing.textContent = ""));
  for (let tick = 1; !signal.aborted; tick++) {
    await pause(100);
    if (stale || (status === "running" && tick % 10 === 0)) {
      stale = false;
      await draw().catch(() => pause(1000).then(() => (stale = true)));
    }
  }
}

async function follow(path, after, signal, take, restart) {
  while (!signal.aborted) {
    try {
      const { body } = await request(`${path}/events`, { signal, headers: { "Last-Event-ID": after } });
      const reader = body.pipeThrough(new TextDecoderStream()).getReader();
      restart();
      for (let rest = "", part; !(part = await reader.read()).done; ) {
        const lines = (rest + part.value).split("\n");
        rest = lines.pop();
        for (const line of lines.filter((line) => line.startsWith("data: "))) {
          const event = JSON.parse(line.slice(6));
          after = event.seq || after;
          take(event);
        }
      }
    } catch {
      // The server is away. The next try goes on from `after`.
    }
    await pause(1000);
  }
}

function turnPart(path, turn) {
  const start = turn.calls[0].started;
  const end = turn.calls[0].finished ?? Date.now() / 1000;
  const share = (seconds) => `${(100 * seconds) / Math.max(end - start, 0.001)}%`;
  const row = (call) => {
    const seconds = (call.finished ?? end) - call.started;
    const bar = h("i", { className: call.status }), name = h("span", {}, call.name);
    Object.assign(bar.style, { left: share(call.started - start), width: share(seconds) });
    name.style.paddingLeft = `${call.depth}rem`;
    return h("button", { className: "call", onclick: () => showCall(path, call) },
      name, h("span", { className: "track" }, bar),
      h("small", {}, call.status === "done" ? `${seconds.toFixed(1)} s` : call.status));
  };
  const timeline = h("div", { className: "card timeline" }, turn.calls.slice(-MOST_CALLS).map(row));
  if (turn.calls.length > MOST_CALLS) {
    const all = () => timeline.replaceChildren(...turn.calls.map(row));
    timeline.prepend(button(`Show all ${turn.calls.length} calls`, all));
  }
  return h("article", {},
    h("p", { className: "prompt" }, turn.prompt),
    timeline,
    // The server rendered this from Markdown, with raw HTML and images off.
    turn.html.map((innerHTML) => h("div", { className: "reply", innerHTML })),
    turn.error && h("p", { className: "error" }, turn.error));
}

async function showCall(path, { path: at }) {
  const call = await get(`${path}/call?path=${encodeURIComponent(at)}`);
  const dialog = document.querySelector("dialog");
  dialog.replaceChildren(
    h("header", {}, h("h2", {}, call.name), pill(call.status), button("Close", () => dialog.close())),
    h("small", {}, [call.model, tokens(call.usage), dollars(call.cost)].filter(Boolean).join(", ")),
    h("h3", {}, "Arguments"), h("pre", {}, JSON.stringify(call.arguments, null, 2)),
    h("h3", {}, "Result"), h("pre", {}, call.result ?? "None yet."));
  dialog.showModal();
}
