// The server renders every page. This starts the scripts that keep it fresh and post its forms.

import { all, getPage, localizeTimes, make, root, toast } from "./common.js";
import { keepFresh } from "./live.js";
import "./again.js";
import "./forms.js";

const zone = new Date().getTimezoneOffset();

// Load what an element stands for: the charts, or the body of a timeline's row.
async function fill(element) {
  const url = new URL(element.dataset.src, location.href);
  url.searchParams.set("zone", zone);
  const body = element.querySelector(":scope > .body") ?? element.appendChild(make("div", { className: "body" }));
  try {
    const page = await getPage(url);
    body.replaceChildren(...(page.getElementById("body") ?? page.body).children);
    localizeTimes(body);
    for (const list of all(".pieces", body)) list.scrollTop = list.scrollHeight;
    if (body.querySelector("[data-incomplete]")) setTimeout(fill, 3000, element);
  } catch (error) {
    body.textContent = error.message;
  }
}

document.addEventListener("toggle", ({ target }) => {
  if (target.open && target.dataset.src) fill(target);
  if (target.open && target.name) {
    target.querySelector("input, textarea").focus();
    target.scrollIntoView({ block: "nearest" });
  }
}, true);

// Try a download first, so that a refusal is shown here and not in place of the page.
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-download]")) return;
  event.preventDefault();
  const { href } = event.target;
  getPage(href).then(() => location.assign(href), (error) => toast(error.message));
});

document.addEventListener("change", ({ target }) => target.matches(".filters select") && target.form.submit());

document.addEventListener("keydown", (event) => {
  const searchBox = document.querySelector("[type=search]");
  if (event.key !== "/" || event.target.matches("input, textarea") || !searchBox) return;
  event.preventDefault();
  searchBox.focus();
});

function prefer(name, value) {
  document.cookie = `plainloop_${name}=${value}; path=${root || "/"}; max-age=31536000; samesite=lax`;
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

// The token leaves the address, now that it is a cookie.
const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);

keepFresh();
for (const field of all("[name=zone]")) field.value = zone;
all("section[data-src]").forEach(fill);
const linked = document.getElementById(location.hash.slice(1));
if (linked?.dataset.src) linked.open = true;
