// The server renders every page. This keeps them fresh, and posts their forms to the API.

const words = document.body.dataset;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const clock = new Intl.DateTimeFormat(document.documentElement.lang, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23",
});
const sources = new WeakMap(); // each live element's HTML as the server sent it

function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (element.textContent = ""), 8000);
}

async function ask(url, options) {
  const response = await fetch(url, options).catch(() => Promise.reject(Error(words.offline)));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Error(body?.error?.message ?? `${response.status} ${response.statusText}`);
}

// Keeping fresh

function adopt(element) {
  if (element.matches(".group")) return [...element.children].forEach(adopt);
  sources.set(element, element.outerHTML);
  for (const time of all("time", element)) time.textContent = clock.format(new Date(time.dateTime));
  if (element.dataset.follow) follow(element);
}

// What has not changed stays, with its focus, its open panels and whatever is typed in it.
function patch(region, fresh) {
  const key = (element) => element.id || sources.get(element) || element.outerHTML;
  const old = new Map([...region.children].map((child) => [key(child), child]));
  const wanted = [...fresh.children].map((child) => {
    const before = old.get(key(child));
    if (before?.matches(".group")) return patch(before, child);
    if (before && sources.get(before) === child.outerHTML) return before;
    adopt(child);
    if (before?.open) child.open = true;
    return child;
  });
  const staying = new Set(wanted);
  for (const child of [...region.children]) if (!staying.has(child)) child.remove();
  let next = region.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else region.insertBefore(child, next);
  }
  Object.assign(region.dataset, fresh.dataset);
  region.style.cssText = fresh.style.cssText;
  return region;
}

let latest = 0;
async function refresh() {
  const turn = ++latest;
  const page = parse(await (await ask(location.href)).text());
  if (turn !== latest) return;
  const places = new Map(all(".ask").map((card) => [card.id, card.offsetTop]));
  stayingAtTheEnd(() => {
    for (const region of all("[data-live]")) patch(region, page.getElementById(region.id));
  });
  // A card that has just moved under the pointer must not take a click meant for another.
  for (const card of all(".ask").filter((card) => places.get(card.id) !== card.offsetTop)) {
    card.classList.add("settling");
    setTimeout(() => card.classList.remove("settling"), 700);
  }
}

async function poll() {
  const began = performance.now();
  const seconds = all("[data-live]").map((region) => +region.dataset.live).find(Boolean);
  if (!seconds) return;
  if (poll.started && !document.hidden) await refresh().catch((error) => toast(error.message));
  poll.started = true;
  setTimeout(poll, Math.max(seconds * 1000, (performance.now() - began) * 4));
}

async function fill(element) {
  const url = new URL(element.dataset.src, location.href);
  url.searchParams.set("zone", new Date().getTimezoneOffset());
  delete element.dataset.src;
  const body = Object.assign(document.createElement("div"), { className: "body" });
  element.append(body);
  try {
    body.append(...parse(await (await ask(url)).text()).body.children);
    for (const list of all(".pieces", body)) list.scrollTop = list.scrollHeight;
  } catch (error) {
    body.textContent = error.message;
  }
}

// Chat

function stayingAtTheEnd(change) {
  const page = document.documentElement;
  const wasAtTheEnd = page.scrollHeight - scrollY - innerHeight < 80;
  change();
  if (composer && wasAtTheEnd) scrollTo(0, page.scrollHeight);
}

function follow(element) {
  const draft = element.querySelector(".draft");
  const stream = new EventSource(element.dataset.follow);
  stream.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "TextDelta") stayingAtTheEnd(() => draft.append(event.text));
    if (event.type === "Requested" && !event.aside) draft.textContent = "";
    if (event.type === "Result") stream.close();
    if (event.type === "Result" || event.type === "CallStarted") {
      clearTimeout(follow.timer);
      follow.timer = setTimeout(() => refresh().catch((error) => toast(error.message)), 30);
    }
  };
}

// Forms

// Put together as text, since a JavaScript number would round a long id.
function bodyOf(form) {
  const { call, seq } = form.closest(".actions")?.dataset ?? {};
  const pairs = [call && `"call":${JSON.stringify(call)}`, seq && `"seq":${seq}`];
  for (const field of all("[name]", form)) {
    const value = field.type === "number" ? field.valueAsNumber : field.value;
    pairs.push(`"${field.name}":${JSON.stringify(value)}`);
  }
  const corrected = all("[data-argument]", form).map((field) => {
    const { argument, json } = field.dataset;
    if (field.value === field.defaultValue) return `${argument}:${json}`;
    if (json.startsWith('"')) return `${argument}:${JSON.stringify(field.value)}`;
    try {
      JSON.parse(field.value);
    } catch {
      throw Error(`${JSON.parse(argument)}: ${words.invalid}`);
    }
    return `${argument}:${field.value}`;
  });
  if (corrected.length) pairs.push(`"arguments":{${corrected}}`);
  return `{${pairs.filter(Boolean)}}`;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await ask(form.dataset.post, { method: "POST", headers, body: bodyOf(form) });
    if ((await response.json()).changed === false) toast(words.unchanged);
    if (form === composer) {
      form.reset();
      scrollTo(0, document.documentElement.scrollHeight);
    }
    await refresh();
    if (!form.isConnected) (composer?.goal ?? document.querySelector("main")).focus({ preventScroll: true });
  } catch (error) {
    toast(error.message);
  } finally {
    form.ariaBusy = null;
  }
});

document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.dataset.src) fill(target);
  if (target.open && target.name) {
    target.querySelector("input, textarea").focus();
    target.scrollIntoView({ block: "nearest" });
  }
}, true);

document.addEventListener("change", ({ target }) => target.matches(".filters select") && target.form.submit());

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  // Enter also confirms a candidate in a Chinese input method, which Safari reports only as 229.
  const composing = event.isComposing || event.keyCode === 229;
  if (key === "Enter" && target === composer?.goal && !event.shiftKey && !composing) {
    event.preventDefault();
    composer.requestSubmit();
  } else if (key === "/" && !target.matches("input, textarea") && all("[type=search]").length) {
    event.preventDefault();
    all("[type=search]")[0].focus();
  }
});

function prefer(name, value) {
  document.cookie = `plainloop_${name}=${value}; path=${words.root || "/"}; max-age=31536000; samesite=lax`;
}

document.querySelector("[data-language]").onclick = ({ target }) => {
  prefer("language", target.dataset.language);
  location.reload();
};

document.getElementById("theme").onclick = () => {
  const page = document.documentElement.dataset;
  const dark = page.theme ? page.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  prefer("theme", (page.theme = dark ? "light" : "dark"));
};

// The token leaves the address, now that it is a cookie. A chat's thread enters it.
const composer = document.querySelector(".composer");
const address = new URL(location.href);
address.searchParams.delete("token");
if (composer) address.searchParams.set("thread", composer.thread.value);
history.replaceState(null, "", address);

all("[data-live] > *").forEach(adopt);
all("section[data-src]").forEach(fill);
if (composer) scrollTo(0, document.documentElement.scrollHeight);
poll();
