// What the other scripts share.

export const root = document.body.dataset.root;
export const words = JSON.parse(document.body.dataset.words);

export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (element.textContent = ""), 8000);
}

// Fetch, or throw an error in the reader's language. The server's own words are English, and are
// added only where they say more than its status does.
async function ask(url, options) {
  const response = await fetch(url, options).catch(() => Promise.reject(Error(words.offline)));
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null);
  const lead = words[status] ?? words[status >= 500 ? 500 : 400];
  const detail = status === 400 ? body?.error?.message ?? "" : "";
  throw Object.assign(Error(`${lead} ${detail}`.trim()), { status });
}

export async function getPage(url) {
  const response = await ask(url);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

export async function post(url, body, headers = {}) {
  const options = { method: "POST", headers: { "Content-Type": "application/json", ...headers }, body };
  return (await ask(url, options)).json();
}

const minutes = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const clock = new Intl.DateTimeFormat(document.documentElement.lang, minutes);
const exactClock = new Intl.DateTimeFormat(document.documentElement.lang, { ...minutes, second: "2-digit" });

export function localizeTimes(element) {
  for (const time of all("time", element)) {
    const moment = new Date(time.dateTime);
    time.textContent = ("exact" in time.dataset ? exactClock : clock).format(moment);
    time.title = moment.toLocaleString(document.documentElement.lang);
  }
}
