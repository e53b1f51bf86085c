// Light or dark theme: follows the system preference until the user selects one.

import { $ } from "./dom.js";

const { dataset } = document.documentElement;

dataset.theme = localStorage.getItem("theme") ?? "";
$("theme").addEventListener("click", () => {
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = dark ? "light" : "dark"));
});
