// The frame: signing in, and choosing a page from the URL's fragment.

import { actorPage } from "./actor.js";
import { actorsPage } from "./actors.js";
import { get, live, server } from "./api.js";
import { callPage, callsPage } from "./calls.js";
import { empty, h, tick } from "./dom.js";
import { inboxPage } from "./inbox.js";

const PAGES = { actors: actorsPage, inbox: inboxPage, actor: actorPage, calls: callsPage, call: callPage };
const byId = (id) => document.getElementById(id);
let leaving = new AbortController();

async function route() {
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", "#actors");
  }
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [wanted, query] = location.hash.slice(1).split("?");
  const name = Object.hasOwn(PAGES, wanted) ? wanted : "actors";
  const parameters = Object.fromEntries(new URLSearchParams(query));
  byId("nav-inbox").classList.toggle("here", name === "inbox");
  byId("nav-actors").classList.toggle("here", name !== "inbox");
  document.title = `${parameters.address ?? (name === "inbox" ? "Inbox" : "Actors")} · Repertory`;
  const page = await open(PAGES[name], parameters, signal).catch((error) =>
    error.code === "unauthorized" ? signIn() : h(".card", empty("This page cannot be shown", error.message)),
  );
  if (signal.aborted) return;
  document.querySelector("main").replaceChildren(page);
  scrollTo(0, 0);
}

async function open(page, parameters, signal) {
  server.readOnly = (await get("info")).read_only;
  byId("mode").textContent = server.readOnly ? "Read-only" : "Live";
  byId("mode").classList.toggle("read-only", server.readOnly);
  await live(signal, async () => {
    const { length } = await get("pending", null, { limit: 100 });
    byId("waiting").textContent = length > 99 ? "99+" : length || "";
    tick();
  });
  return page(parameters, signal);
}

function signIn() {
  const refused = sessionStorage.getItem("token");
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    placeholder: "Token",
    "aria-label": "Token",
    required: "",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    route();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h(
      "p",
      refused
        ? "The server refused that token."
        : "Paste the token that the server was given, or printed when it started.",
    ),
    input,
    h("button.primary", "Open the inspector"),
  );
}

addEventListener("hashchange", route);
route();
