// Requests to the API, and the pieces that pages share. Text is only ever set as text.

export function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function tell(text) {
  document.querySelector("#notice").textContent = text;
}

export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, ...options.headers };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.status === 401) location.hash = "#/token";
  if (response.ok) return response;
  const text = await response.text();
  if (response.status === 401) throw new Error(sessionStorage.token ? "That token is wrong." : "");
  throw new Error(text.startsWith("{") ? JSON.parse(text).detail : text);
}

export const get = async (path) => (await request(path)).json();

export async function post(path, body, headers) {
  tell("");
  headers = { "Content-Type": "application/json", ...headers };
  return (await request(path, { method: "POST", body, headers })).json();
}

export const pathOf = (session) => `sessions/${encodeURIComponent(session)}`;
export const pill = (status) => h("span", { className: `pill ${status}` }, status);
export const dollars = (cost) => (cost === null ? "cost unknown" : `$${cost.toFixed(4)}`);
export const tokens = (usage) => `${usage.input_tokens ?? 0} in, ${usage.output_tokens ?? 0} out`;

export function button(label, act, className = "") {
  const element = h("button", { type: "button", className }, label);
  element.onclick = async () => {
    element.disabled = true;
    try {
      await act();
    } finally {
      element.disabled = false;
    }
  };
  return element;
}

// Rebuilds only the children whose key changed, so that focus and typing survive.
export function sync(parent, items, keyOf, build) {
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  const children = items.map((item) => {
    const key = keyOf(item);
    return old.get(key) ?? Object.assign(build(item), { key });
  });
  const kept = new Set(children);
  for (const child of old.values()) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

export function composer(path, sent) {
  const input = h("textarea", { ariaLabel: "Message", placeholder: "Message", rows: 2 });
  let key;
  input.oninput = () => (key = crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const send = button("Send", async () => {
    if (!input.value.trim()) return;
    const prompt = input.value;
    const { session } = await post(path, JSON.stringify({ prompt }), { "Idempotency-Key": key });
    if (input.value === prompt) input.value = "";
    sent(session);
  }, "primary");
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.click();
  };
  return h("div", { className: "composer" }, input, send);
}

export function requestCard(session, asked, title) {
  const settle = (verb, body) => post(`${pathOf(session)}/requests/${asked.id}/${verb}`, body);
  const shown = JSON.stringify(asked.arguments, null, 2).replace(
    /[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);
  const rows = Math.min(shown.split("\n").length, 16);
  const editor = h("textarea", { ariaLabel: "Arguments", className: "code", value: shown, rows });
  const isQuestion = asked.kind === "question", isApproval = asked.kind === "approval";
  const label = { question: "Answer", approval: "Reason to deny" }[asked.kind] ?? "Its result";
  const words = h("input", { ariaLabel: label, placeholder: label });
  editor.readOnly = !isApproval;
  const approve = (always) => () => {
    if (editor.value === shown) return settle("approve", JSON.stringify({ always }));
    JSON.parse(editor.value); // It is sent as typed, since JavaScript would round large numbers.
    return settle("approve", `{"always": ${always}, "arguments": ${editor.value}}`);
  };
  const heading = {
    approval: `${asked.agent} wants to call ${asked.tool}`,
    question: `${asked.agent} asks`,
  }[asked.kind] ?? `It is not known whether ${asked.tool} took effect`;
  return h("section", { className: "card request" },
    h("h3", {}, heading),
    title && h("a", { href: `#/${pathOf(session)}` }, title),
    asked.message && h("pre", {}, asked.message),
    !isQuestion && editor,
    h("div", { className: "row" },
      !isQuestion && button(isApproval ? "Approve" : "Run again", approve(false), "primary"),
      asked.grant.length > 0 && button(`Allow ${asked.grant.join(", ")}`, approve(true)),
      words,
      !isApproval && button("Answer", () => settle("answer", JSON.stringify({ text: words.value }))),
      button("Deny", () => settle("deny", JSON.stringify({ reason: words.value })))));
}
