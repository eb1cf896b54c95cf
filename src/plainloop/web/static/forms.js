// Checks a form's fields, and posts it to the API. A problem is shown beside its field.

import { all, make, post, toast, words } from "./common.js";
import { refresh } from "./live.js";

const LIMITS = {
  minimum: (value, limit) => Number(value) < limit,
  maximum: (value, limit) => Number(value) > limit,
  exclusiveMinimum: (value, limit) => Number(value) <= limit,
  exclusiveMaximum: (value, limit) => Number(value) >= limit,
  minLength: (value, limit) => [...value].length < limit,
  maxLength: (value, limit) => [...value].length > limit,
};

class Problem extends Error {
  constructor(field, name, detail = "") {
    super(words[name].replace("{0}", () => detail));
    this.field = field;
  }
}

// Return a field's value as JSON text, since a JavaScript number would round a long id.
function jsonOf(field) {
  const { json: original, rules: ruleText } = field.dataset;
  if (original && field.value === field.defaultValue) return original;
  if (!ruleText) return JSON.stringify(field.value);
  const rules = JSON.parse(ruleText);
  const isText = original?.startsWith('"') || (original === "null" && rules.types.includes("string"));
  const value = isText ? field.value : field.value.trim();
  const json = isText ? JSON.stringify(value) : typed(field, value, rules.types);
  if (json === "null") return json;
  if (rules.enum && !rules.enum.some((choice) => JSON.stringify(choice) === json)) {
    throw new Problem(field, "enum", rules.enum.join(", "));
  }
  for (const [name, isBroken] of Object.entries(LIMITS)) {
    if (name in rules && isBroken(isText ? value : json, rules[name])) throw new Problem(field, name, rules[name]);
  }
  return json;
}

function typed(field, value, types) {
  const narrow = value.normalize("NFKC").replace("。", "."); // as a Chinese input method types it
  const [type, ...others] = types.filter((each) => each !== "null");
  if (types.includes("null") && ["", "null"].includes(narrow)) return "null";
  const pattern = { integer: /^-?\d+(\.0+)?$/, number: /^-?\d+(\.\d+)?(e[+-]?\d+)?$/i, boolean: /^(true|false)$/ }[type];
  if (pattern && !others.length) {
    if (!pattern.test(narrow)) throw new Problem(field, type);
    const json = narrow.replace(/^(-?)0+(?=\d)/, "$1");
    return type === "integer" ? json.split(".")[0] : json;
  }
  try {
    JSON.parse(value);
  } catch {
    throw new Problem(field, "json");
  }
  return value;
}

function bodyOf(form) {
  for (const field of all("[required]", form)) {
    if (field.type === "checkbox" && !field.checked) throw new Problem(field, "unticked");
    if (!field.value.trim()) throw new Problem(field, "required");
  }
  const { call, seq } = form.closest(".actions")?.dataset ?? {};
  const pairs = all("[name]", form).map((field) => `"${field.name}":${jsonOf(field)}`);
  if (call) pairs.push(`"call":${JSON.stringify(call)}`);
  if (seq) pairs.push(`"seq":${seq}`);
  const corrected = all("[data-argument]", form).map((field) => `${field.dataset.argument}:${jsonOf(field)}`);
  if (corrected.length) pairs.push(`"arguments":{${corrected}}`);
  return `{${pairs}}`;
}

function showProblem(form, { field, message }) {
  const problem = make("span", { className: "problem", role: "alert", textContent: message });
  if (!field) return form.isConnected ? form.append(problem) : toast(message);
  field.closest("label").after(problem);
  field.ariaInvalid = "true";
  field.focus();
}

async function submit(form) {
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  for (const problem of all(".problem", form)) problem.remove();
  for (const field of all("[aria-invalid]", form)) field.ariaInvalid = null;
  form.ariaBusy = "true";
  try {
    const answer = await post(form.dataset.post, bodyOf(form));
    if (answer.changed === false) toast(words.unchanged);
    form.closest(".ask")?.setAttribute("data-decided-here", "");
    await refresh().catch((error) => toast(error.message));
    if (!form.isConnected) (document.querySelector(".composer textarea") ?? document.querySelector("main")).focus({ preventScroll: true });
  } catch (error) {
    showProblem(form, error);
  } finally {
    form.ariaBusy = null;
  }
}

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.post) return;
  event.preventDefault();
  submit(event.target);
});
