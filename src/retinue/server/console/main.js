// The pages, and the lists beside them.

import { composer, get, h, pathOf, pill, requestCard, sync, tell } from "./parts.js";
import { sessionPage } from "./session.js";

const main = document.querySelector("main");
let leaving = new AbortController();

const pages = {
  async ""() {
    const open = (session) => (location.hash = `#/${pathOf(session)}`);
    main.replaceChildren(h("h2", {}, "What should the team do?"), composer("sessions", open));
    main.querySelector("textarea").focus();
  },
  sessions: (id) => sessionPage(main, decodeURIComponent(id), leaving.signal),
  async inbox() {
    main.replaceChildren(h("h2", {}, "Inbox"), h("div", { id: "inbox" }));
  },
  async team() {
    const { diagram, files } = await get("team");
    const card = (file) => h("section", { className: "card" },
      h("h3", {}, file.name, " ", pill(file.kind)),
      h("p", {}, file.description),
      file.problems.map(({ severity, line, cause, mend }) =>
        h("p", { className: severity }, `Line ${line}: ${cause} ${mend}`)));
    main.replaceChildren(h("h2", {}, "Team"), h("pre", { className: "card" }, diagram),
      h("div", {}, files.map(card)));
  },
  async token() {
    const input = h("input", { type: "password", ariaLabel: "Token", placeholder: "Token" });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.token = input.value.trim();
      tell("");
      location.hash = "#/";
    };
    main.replaceChildren(h("h2", {}, "Enter the server's token"),
      h("form", { className: "row", onsubmit }, input, h("button", { className: "primary" }, "Open")));
    input.focus();
  },
};

async function refresh() {
  if (location.hash === "#/token") return;
  const [sessions, requests] = await Promise.all([get("sessions"), get("requests")]);
  const link = (info) => h("a", { href: `#/${pathOf(info.id)}` }, h("span", {}, info.title), pill(info.status));
  sync(document.querySelector("#sessions"), sessions, (info) => info.id + info.status, link);
  document.querySelector("#waiting").textContent = requests.length || "";
  const inbox = document.querySelector("#inbox");
  if (inbox) sync(inbox, requests, (r) => r.session + r.id, (r) => requestCard(r.session, r, r.title));
  for (const a of document.querySelectorAll("nav a")) a.ariaCurrent = a.hash === location.hash ? "page" : null;
}

function route() {
  leaving.abort();
  leaving = new AbortController();
  const [, name, ...rest] = location.hash.split("/");
  (pages[name] ?? pages[""])(rest.join("/"));
  refresh();
}

addEventListener("unhandledrejection", (event) => tell(event.reason.message));
addEventListener("hashchange", route);
route();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 1000));
  if (!document.hidden) await refresh().catch(() => {});
}
