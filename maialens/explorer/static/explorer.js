// The explorer has one state. Every change to it, and every answer, draws the page again from it.

import { html, morph } from "../../viz/templates/dom.js";
import { step } from "./lines.js";
import { linkTo, received } from "./links.js";
import { page } from "./page.js";
import { dueReply } from "./play.js";
import { questions } from "./questions.js";

/** How many steps of Undo outlive a reload. */
const N_KEPT = 100;

/** @param {About} about @returns {State} */
const firstState = (about) => ({
  view: about.start,
  past: [],
  future: [],
  games: about.games,
  shelved: {},
  draft: null,
  pastDrafts: [],
  futureDrafts: [],
  entry: "",
  message: null,
  promoting: null,
  cursor: null,
  drag: null,
  together: true,
  requested: [],
  namesVersion: 0,
  layer: 0,
  isGraphOpen: false,
});

/** @param {About} about @param {Host} host @param {(app: App) => void} paint */
function makeApp(about, host, paint) {
  let state = { ...firstState(about), ...host.restored };
  /** @type {string | undefined} */
  let lastGesture;
  let isDrawing = false;
  const asker = questions(host, draw);

  function draw() {
    // Removing a field that has the focus fires its events in the middle of a drawing.
    if (isDrawing) return queueMicrotask(draw);
    isDrawing = true;
    try {
      asker.around(() => paint(app));
    } finally {
      isDrawing = false;
    }
    const reply = dueReply(app);
    // Undo takes back the user's move and the reply to it together.
    if (reply) app.look(reply, { message: state.message });
  }

  /** @param {View} view @param {Partial<State>} more @param {boolean} isStep */
  function show(view, more, isStep) {
    asker.viewChanged();
    host.save(view, linkTo(about, view), isStep);
    app.set({ view, message: null, promoting: null, ...more });
  }

  /** @param {"past" | "future"} from @param {"past" | "future"} to @param {boolean} isStep */
  function travel(from, to, isStep) {
    lastGesture = undefined;
    if (state.draft) {
      const [left, joined] = /** @type {const} */ ([`${from}Drafts`, `${to}Drafts`]);
      const draft = state[left].at(-1);
      const stacks = {
        [left]: state[left].slice(0, -1),
        [joined]: [...state[joined], state.draft],
      };
      return show(state.view, draft ? { draft, ...stacks } : {}, isStep && Boolean(draft));
    }
    const view = state[from].at(-1);
    const stacks = { [from]: state[from].slice(0, -1), [to]: [...state[to], state.view] };
    // With nowhere to go, the address must still come to hold the view that is shown.
    show(view ?? state.view, view ? stacks : {}, isStep && Boolean(view));
  }

  /** @type {App} */
  const app = {
    about,
    host,
    want: asker.want,
    get state() {
      return state;
    },
    get view() {
      return state.view;
    },
    get network() {
      return about.networks[state.view.network];
    },
    set(changes) {
      state = { ...state, ...changes };
      draw();
    },
    look(changes, more = {}) {
      lastGesture = undefined;
      show({ ...state.view, ...changes }, more, false);
    },
    change(changes, { gesture, more } = {}) {
      const isStep = gesture === undefined || gesture !== lastGesture;
      lastGesture = gesture;
      const past = isStep ? [...state.past, state.view] : state.past;
      show({ ...state.view, ...changes }, { past, future: [], ...more }, isStep);
    },
    changeDraft(changes) {
      if (!state.draft) return;
      const draft = { ...state.draft, ...changes };
      if (JSON.stringify(draft) === JSON.stringify(state.draft)) return;
      const pastDrafts = [...state.pastDrafts, state.draft];
      show(state.view, { draft, pastDrafts, futureDrafts: [] }, true);
    },
    // It adds a step to the browser's history, so that Back can close it.
    openGraph: () => show(state.view, { isGraphOpen: true }, true),
    undo: () => travel("past", "future", false),
    // It adds a step to the browser's history, so that Back can undo it again.
    redo: () => travel("future", "past", true),
  };
  host.onTravel?.((isBack) => {
    if (state.isGraphOpen) app.look({}, { isGraphOpen: false });
    else if (isBack) app.undo();
    else travel("future", "past", false);
  });
  host.keep?.(() => {
    const { games, shelved, past, future, draft } = state;
    return { games, shelved, past: past.slice(-N_KEPT), future: future.slice(-N_KEPT), draft };
  });
  return app;
}

/** Show each view that comes from outside: a link, or a notebook's Python. @param {App} app */
function followHost(app) {
  let nGiven = 0;
  app.host.watch(async (given) => {
    const own = ++nGiven;
    const { view, message } = await received(app, given);
    if (own !== nGiven) return;
    const stacks = own > 1 ? { past: [...app.state.past, app.view], future: [] } : {};
    // A link that cannot be read stays in the address bar, where the user can see what it lacks.
    if (view)
      app.look(view, { message: message ?? (own > 1 ? null : app.state.message), ...stacks });
    else app.set({ message });
  });
}

/** @param {App} app @param {KeyboardEvent} event */
function onKey(app, event) {
  const [{ view, state }, target] = [app, /** @type {Element} */ (event.composedPath()[0])];
  if (event.defaultPrevented || state.isGraphOpen) return;
  if (event.key === "Escape") return app.set({ cursor: null, promoting: null });
  const isEmptyEntry = target.id === "entry" && !state.entry;
  if (target.matches("textarea, input:not([type=checkbox])") && !isEmptyEntry) return;
  /** @type {number | undefined} */
  const ply = {
    ArrowLeft: view.ply - 1,
    ArrowRight: view.ply + 1,
    Home: 0,
    End: view.moves.length,
  }[event.key];
  const isCommand = event.ctrlKey || event.metaKey;
  if (isCommand && event.key.toLowerCase() === "z") (event.shiftKey ? app.redo : app.undo)();
  else if (ply !== undefined && !state.draft && !isCommand && !event.altKey) step(app, ply);
  else return;
  event.preventDefault();
}

/** What cannot be said in the elements themselves: focus, scrolling and the dialog. @param {ShadowRoot} root */
function painter(root) {
  /** @type {Element | null} */
  let followed = null;
  return (/** @type {App} */ app) => {
    const [hadFocus, wasPromoting] = [
      root.activeElement !== null,
      root.getElementById("promotion") !== null,
    ];
    morph(/** @type {Element} */ (root.getElementById("app")), page(app));
    const find = (/** @type {string} */ selector) =>
      /** @type {HTMLElement | null} */ (root.querySelector(selector));
    if (!wasPromoting) find("#promotion button")?.focus();
    // Or else the keys would go to the notebook once a pressed button has gone.
    if (hadFocus && !root.activeElement) find("#app")?.focus({ preventScroll: true });
    /** @type {HTMLDialogElement | null} */ (find("dialog:not([open])"))?.showModal();
    const current = find("[aria-current=true]");
    if (current !== followed && current?.parentElement) {
      current.parentElement.scrollTop =
        current.offsetTop - (current.parentElement.clientHeight - current.offsetHeight) / 2;
    }
    if (current !== followed && root.activeElement === followed) current?.focus();
    if (!current && followed) find("#line")?.scrollTo(0, 0);
    followed = current;
  };
}

/**
 * @param {HTMLElement} element @param {Host} host
 * @param {{styles: string, shapes: string}} assets `shapes` is python-chess's drawings of the pieces.
 */
export async function mount(element, host, { styles, shapes }) {
  // A notebook may mount again on the same element, which can have only one shadow root.
  const holder = html("div", {});
  element.replaceChildren(holder);
  const root = holder.attachShadow({ mode: "open" });
  const about = await host.ask("about", {});
  if (about.error !== undefined) return root.append(about.error);
  const source = `<svg xmlns="http://www.w3.org/2000/svg" width="0" height="0" style="position: absolute"><defs>${shapes}</defs></svg>`;
  const pieces = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  root.append(html("style", {}, styles), pieces, html("div", { id: "app" }));
  const app = makeApp(about, host, painter(root));
  (host.keys ?? holder).addEventListener("keydown", (event) => {
    // A notebook must not take the explorer's keys for its own shortcuts.
    event.stopPropagation();
    onKey(app, /** @type {KeyboardEvent} */ (event));
  });
  // Keys that are pressed in the graph's frame do not reach this page, so the frame passes one on.
  addEventListener("message", ({ source, data }) => {
    if (data === "Escape" && source === root.querySelector("iframe")?.contentWindow)
      root.querySelector("dialog")?.close();
  });
  followHost(app);
}
