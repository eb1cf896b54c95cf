// Keeps a page fresh. Each region marked `data-live` takes what has changed from a new copy.

import { all, getPage, localizeTimes, make, toast, words } from "./common.js";

const SETTLING_MS = 700;

const sources = new WeakMap(); // each live element's HTML as the server sent it
const keepsCards = !document.querySelector(".page-chat"); // a chat shows outcomes in its own way

function adopt(element) {
  if (element.matches(".group")) return [...element.children].forEach(adopt);
  sources.set(element, element.outerHTML);
  const about = element.querySelector(":scope > .about");
  if (about) sources.set(about, about.outerHTML);
  localizeTimes(element);
}

// Return what should stand in an element's place. A card keeps its forms, and what is typed there.
function updated(before, fresh) {
  if (before?.matches(".group")) return patch(before, fresh);
  if (before && sources.get(before) === fresh.outerHTML) return before;
  adopt(fresh);
  if (before?.matches(".ask") && fresh.querySelector(".about")) {
    const [about, freshAbout] = [before, fresh].map((card) => card.querySelector(".about"));
    if (about && sources.get(about) !== sources.get(freshAbout)) about.replaceWith(freshAbout);
    return before;
  }
  if (before?.open) fresh.open = true;
  return fresh;
}

function patch(region, fresh) {
  const key = (element) => element.id || sources.get(element) || element.outerHTML;
  const children = [...region.children];
  const old = new Map(children.map((child) => [key(child), child]));
  const wanted = [...fresh.children].map((child) => updated(old.get(key(child)), child));

  // A card that is no longer listed stays where it is, until `revisit` says what came of it.
  const listed = new Set(wanted.map((child) => child.id));
  children.forEach((child, place) => {
    if (!(keepsCards && child.dataset.card) || listed.has(child.id)) return;
    const above = children.slice(0, place).findLast((each) => wanted.includes(each));
    wanted.splice(wanted.indexOf(above) + 1, 0, child);
  });

  const staying = new Set(wanted);
  for (const child of children) if (!staying.has(child)) child.remove();
  let next = region.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else region.insertBefore(child, next);
  }
  Object.assign(region.dataset, fresh.dataset);
  region.style.cssText = fresh.style.cssText;
  return region;
}

// Make a change, and scroll so that whatever is under someone's hands stays there.
function steadily(change) {
  const top = (element) => element.getBoundingClientRect().top;
  const card = document.querySelector(".ask:focus-within") ?? document.querySelector(".ask:hover");
  const anchor = card?.querySelector(".actions");
  const places = new Map(all(".ask .actions").map((actions) => [actions, top(actions)]));
  change();
  if (anchor?.isConnected) scrollBy(0, top(anchor) - places.get(anchor));
  // Buttons that have just moved under the pointer must not take a click meant for others.
  for (const actions of all(".ask .actions")) {
    if (Math.abs(places.get(actions) - top(actions)) < 2) continue;
    actions.classList.add("settling");
    setTimeout(() => actions.classList.remove("settling"), SETTLING_MS);
  }
}

async function revisit(card) {
  let fresh;
  try {
    fresh = (await getPage(card.dataset.card)).querySelector("article");
  } catch (error) {
    if (error.status !== 404) throw error;
    fresh = make("article", { className: "card outcome", textContent: words.gone });
  }
  fresh.id = card.id;
  fresh.dataset.card = card.dataset.card;
  steadily(() => {
    const next = updated(card, fresh);
    if (next === card || !card.isConnected) return;
    // After someone else's decision it keeps its height, so that the cards below stay put.
    if (!card.matches("[data-decided-here]")) next.style.minHeight = `${card.offsetHeight}px`;
    next.toggleAttribute("data-decided-here", card.matches("[data-decided-here]"));
    card.replaceWith(next);
  });
}

let begun = 0;
let shown = 0;
export async function refresh() {
  const turn = ++begun;
  const page = await getPage(location.href);
  if (turn < shown) return;
  shown = turn;
  const listed = new Set(all(".ask", page).map((card) => card.id));
  document.title = page.title;
  document.dispatchEvent(new Event("patching"));
  steadily(() => {
    for (const region of all("[data-live]")) {
      const fresh = page.getElementById(region.id);
      if (fresh) patch(region, fresh);
    }
  });
  document.dispatchEvent(new Event("patched"));
  const unlisted = all(".ask[data-card], [data-unfinished][data-card]").filter((card) => !listed.has(card.id));
  await Promise.all(unlisted.map(revisit));
}

async function poll(isFirst) {
  const began = performance.now();
  const seconds = all("[data-live]").map((region) => +region.dataset.live).find(Boolean);
  if (!seconds) return;
  // The inbox goes on in a hidden tab, whose title has the count.
  const isWanted = !document.hidden || document.querySelector(".page-inbox");
  if (!isFirst && isWanted) await refresh().catch((error) => toast(error.message));
  setTimeout(poll, Math.max(seconds * 1000, (performance.now() - began) * 4));
}

export function keepFresh() {
  all("[data-live] > *").forEach(adopt);
  localizeTimes(document);
  poll(true);
}
