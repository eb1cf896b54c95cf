// The button "Try again from here". It shows the two paths below itself.

import { post, toast } from "./common.js";

document.addEventListener("click", async ({ target: button }) => {
  if (!button.matches("[data-again]")) return;
  button.disabled = true; // each click is paid for
  try {
    const { html } = await post(button.dataset.again, "{}");
    const paths = new DOMParser().parseFromString(html, "text/html").body.children;
    button.closest(".again").querySelector(".paths").replaceChildren(...paths);
  } catch (error) {
    toast(error.message);
  } finally {
    button.disabled = false;
  }
});
