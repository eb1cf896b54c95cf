// The chat's composer, and the text that streams in before the journal has it.

import { all, make, post, root, toast } from "./common.js";
import { refresh } from "./live.js";

const composer = document.querySelector(".composer");
const userBox = document.getElementById("user"); // only staff have one
const stopButton = document.getElementById("stop");
const drafts = document.getElementById("drafts");
const followed = new Set();
const runs = `${root}/api/runs`;

const isAtTheEnd = () => document.documentElement.scrollHeight - scrollY - innerHeight < 80;
const scrollToTheEnd = () => scrollTo(0, document.documentElement.scrollHeight);
const running = () => all("[data-follow]").map((mark) => mark.dataset.follow);
const hasOtherUser = () => userBox && userBox.value.trim() !== userBox.defaultValue;
const randomName = () => crypto.getRandomValues(new Uint32Array(3)).join("");
const refreshOrSay = () => refresh().catch((error) => toast(error.message));

function refreshSoon() {
  clearTimeout(refreshSoon.timer);
  refreshSoon.timer = setTimeout(refreshOrSay, 30);
}

function follow(run, seq) {
  followed.add(run);
  const stream = new EventSource(`${runs}/${run}/events?after=${seq - 1}`);
  let draft = null; // of the reply under way
  let isVoid = false; // its request failed: it stays only until another begins
  stream.onmessage = ({ data, lastEventId }) => {
    const event = JSON.parse(data);
    if (event.type === "TextDelta") {
      const wasAtTheEnd = isAtTheEnd();
      if (isVoid) draft?.remove();
      if (isVoid || !draft) draft = drafts.appendChild(make("p", { className: "text answer draft" }));
      isVoid = false;
      draft.dataset.run = run;
      draft.append(event.text);
      if (wasAtTheEnd) scrollToTheEnd();
      return;
    }
    if (event.type === "RequestFailed") isVoid = true;
    if (event.type === "Replied" && draft) {
      draft.dataset.seq = parseInt(lastEventId);
      draft = null;
    }
    if (event.type === "Result" || event.error?.message) {
      stream.close();
      followed.delete(run);
    }
    if (["Result", "Replied", "CallStarted"].includes(event.type)) refreshSoon();
  };
}

// Bring what only this script knows into line with the turns that the server has sent.
function reconcile() {
  for (const draft of [...drafts.children]) {
    const { run, seq } = draft.dataset;
    const mark = document.getElementById(`follow-${run}`);
    // The journal does not keep a reply that was stopped, so this tab does.
    if (!mark && !seq) sessionStorage.setItem(`stopped ${run}`, draft.textContent);
    if (!mark || Number(mark.dataset.seq) > Number(seq)) draft.remove();
  }
  for (const place of all("[data-partial]")) {
    place.textContent = sessionStorage.getItem(`stopped ${place.dataset.partial}`);
  }
  for (const { dataset } of all("[data-follow]")) {
    if (!followed.has(dataset.follow)) follow(dataset.follow, dataset.seq);
  }
  stopButton.hidden = !running().length;
}

let attempt = {}; // of the last message that failed, so that sending it again starts no second run

async function send(text) {
  const run = !hasOtherUser() && running().at(-1);
  if (run && (await post(`${runs}/${run}/send`, JSON.stringify({ message: text }))).accepted) return;
  // Another user gets a conversation of their own.
  const user = userBox?.value.trim() || undefined;
  const thread = hasOtherUser() ? randomName() : composer.dataset.thread;
  if (attempt.text !== text || attempt.user !== user) attempt = { text, user, thread, key: randomName() };
  const body = JSON.stringify({ goal: text, user, thread: attempt.thread });
  await post(runs, body, { "Idempotency-Key": attempt.key });
  if (hasOtherUser()) location.search = new URLSearchParams({ user: user ?? "", thread: attempt.thread });
  attempt = {};
}

let sending = Promise.resolve(); // messages go one at a time, in order

composer.onsubmit = (event) => {
  event.preventDefault();
  const text = composer.goal.value;
  if (!text.trim()) return;
  composer.goal.value = "";
  sending = sending.then(async () => {
    try {
      await send(text);
    } catch (error) {
      composer.goal.value = [text, composer.goal.value].filter(Boolean).join("\n");
      return toast(error.message);
    }
    await refreshOrSay();
    scrollToTheEnd();
  });
};

composer.goal.onkeydown = (event) => {
  // Enter also confirms a candidate in a Chinese input method, which Safari reports only as 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};

stopButton.onclick = async () => {
  const stops = running().map((run) => post(`${runs}/${run}/cancel`, "{}"));
  await Promise.all(stops).catch((error) => toast(error.message));
  await refreshOrSay();
};

userBox?.addEventListener("input", () => {
  document.querySelector(".conversation").classList.toggle("of-another-user", hasOtherUser());
});

let wasAtTheEnd = true;
document.addEventListener("patching", () => (wasAtTheEnd = isAtTheEnd()));
document.addEventListener("patched", () => {
  reconcile();
  if (wasAtTheEnd) scrollToTheEnd();
});

const address = new URL(location.href);
address.searchParams.set("thread", composer.dataset.thread);
history.replaceState(null, "", address);
reconcile();
scrollToTheEnd();
