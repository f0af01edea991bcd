// Posts the page's forms to the API, shows the active settings, and handles dropped files.

const ROOT = document.querySelector(".brand").getAttribute("href");
const WHOLE_FILE_BYTES = 4e6; // of a larger one, only the first lines are sent to find its columns
const settings = document.querySelector("#settings");
const findField = (key) => document.getElementById(`set-${key}`);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const createdJobIds = [];
let pendingCount = 0;

function expandAncestors(element) {
  for (const details of document.querySelectorAll("details")) details.open ||= details.contains(element);
}

/** Post to the service, and throw its problem if it has one. */
async function post(path, body, method = "POST") {
  // With text/html among the types, a service that has a key asks for it as browsers understand.
  const headers = { Accept: "application/json, text/html;q=0.5", Prefer: "respond-async" };
  const response = await fetch(resolveUrl(path), { method, headers, body }).catch(() => {
    throw { detail: "The service doesn't answer. Nothing was sent, so try again." };
  });
  if (response.status === 401) throw { detail: "Reload, and give the service's key as the password." };
  const payload = await response.json().catch(() => ({}));
  if (!response.ok) throw { detail: `The service answered ${response.status}.`, ...payload };
  return { isJob: response.status === 202, payload };
}

/** Post, and return the result. On failure, show the problem in `output` and return null. */
async function sendAndReport(output, path, body, method) {
  output.className = "";
  output.replaceChildren(body?.get("file")?.name ? `Reading ${body.get("file").name}…` : "Sending…");
  for (const field of document.querySelectorAll("[aria-invalid]")) field.removeAttribute("aria-invalid");
  pendingCount++;
  try {
    const result = await post(path, body, method);
    if (result.isJob) createdJobIds.push(result.payload.id);
    if (!output.className) output.replaceChildren();
    return result;
  } catch (problem) {
    showProblem(problem, output);
    return null;
  } finally {
    pendingCount--;
  }
}

/** Each setting that the message names becomes a link to its field. */
function showProblem({ detail, field }, output) {
  const parts = detail.split("`").map((text, index) => {
    const key = text.split("=")[0];
    if (index % 2 === 0) return text;
    return findField(key) ? createElement("a", { href: `#set-${key}`, textContent: text }) : createElement("code", { textContent: text });
  });
  output.className = "bad";
  output.replaceChildren(...parts);
  const invalidField = field && (findField(field) ?? findField(field.split(".").pop()));
  if (invalidField && settings.contains(output)) {
    invalidField.setAttribute("aria-invalid", "true");
    output.append(" ", createElement("a", { href: `#${invalidField.id}`, textContent: `Change ${invalidField.name}` }));
  }
  output.scrollIntoView({ block: "nearest" });
}

/** Once all files are sent and none was refused, open the job, or the list if there are several. */
function openJobs(output) {
  if (pendingCount > 0 || output.className) return;
  const ids = createdJobIds.splice(0);
  location.assign(resolveUrl(ids.length === 1 ? `${ROOT}jobs/${ids[0]}` : `${ROOT}jobs`));
}

/** Build the request body. Blank "automatic" settings set searchRest, or the API would use defaults. */
function buildFormData() {
  const body = new FormData(settings ?? undefined);
  // In a rerun an empty value unsets a file's setting too, so only a field that was cleared sends one.
  for (const field of settings?.querySelectorAll(".field :is(input:not([type=file]), select)") ?? []) {
    if (field.value || field.defaultValue || field.querySelector("[selected]")) continue;
    const files = body.getAll(field.name).filter((value) => typeof value !== "string");
    body.delete(field.name);
    for (const file of files) body.append(field.name, file);
  }
  const isBlank = [...document.querySelectorAll("[data-searched]")].map((field) => !field.value);
  const isPartial = isBlank.includes(true) && (isBlank.includes(false) || body.get("kind") || body.get("nStates"));
  if (isPartial && !body.get("searchRest")) body.set("searchRest", "true");
  return body;
}

/**
 * Return the form's body with its files reread, or the input whose file must be selected again.
 * For a file that was modified, Firefox would send the old length, and Chromium nothing.
 */
async function readForm(form) {
  const body = buildFormData();
  for (const input of form.querySelectorAll("[type=file]")) {
    const [file] = input.files;
    if (!file) continue;
    const content = await file.arrayBuffer().catch(() => null);
    if (!content) return { staleInput: input };
    const texts = body.getAll(input.name).filter((value) => typeof value === "string");
    body.set(input.name, new Blob([content]), file.name);
    for (const text of texts) body.append(input.name, text);
  }
  return { body };
}

async function submitForm(form, button) {
  const output = form.querySelector("output");
  const { body, staleInput } = form === settings ? await readForm(form) : {};
  if (staleInput) {
    showProblem({ detail: `${staleInput.files[0].name} has changed. Choose it again, and it is sent.` }, output);
    staleInput.value = "";
    staleInput.addEventListener("change", () => form.requestSubmit(button), { once: true });
    return staleInput.click();
  }
  const path = button?.getAttribute("formaction") ?? form.getAttribute("action");
  const result = await sendAndReport(output, path, body, form.dataset.method);
  if (result?.isJob) openJobs(output);
  else if (result && form.dataset.redirect) location.assign(resolveUrl(form.dataset.redirect));
  else if (result) await refresh();
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  await submitForm(form, event.submitter).finally(() => (form.ariaBusy = null));
});

/** Each file becomes a job, with the settings that the page shows. */
async function diagnoseFiles(files) {
  const output = settings?.querySelector("output") ?? document.querySelector("#dropped");
  expandAncestors(output);
  for (const file of files) {
    const body = buildFormData();
    body.set("file", file);
    if (!(await sendAndReport(output, `${ROOT}v1/diagnose`, body))) return settings && selectFile(file);
  }
  if (files.length) openJobs(output);
}

function selectFile(file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  settings.elements.file.files = transfer.files;
  settings.elements.file.dispatchEvent(new Event("change", { bubbles: true }));
}

// The whole page is a drop target, or the browser would navigate to a file dropped outside the box.
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files") || event.target.closest?.(".field")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", name === "dragover");
    if (name === "drop") diagnoseFiles([...event.dataTransfer.files]);
  });
}

function showActiveSettings() {
  const chips = [...settings.querySelectorAll(".field :is(input, select)")].flatMap((field) => {
    const value = field.type === "file" ? (field.files[0]?.name ?? field.dataset.kept) : field.value;
    if (!value) return [];
    const chip = createElement("li");
    chip.append(createElement("a", { href: `#${field.id}`, textContent: `${field.name}: ${value.slice(0, 60)}` }));
    return [chip];
  });
  const list = document.querySelector("#in-force");
  if (list.textContent !== chips.map((chip) => chip.textContent).join("")) list.replaceChildren(...chips);
}

async function fetchColumns() {
  const body = new FormData(settings);
  const file = body.get("file");
  if (file.size > WHOLE_FILE_BYTES) {
    const start = new Uint8Array(await file.slice(0, WHOLE_FILE_BYTES / 8).arrayBuffer());
    body.set("file", new Blob([start.slice(0, start.lastIndexOf(10) + 1)]), file.name);
  }
  const { payload: names } = await post(`${ROOT}columns`, body);
  document.querySelector("#columns").replaceChildren(...names.map((value) => createElement("option", { value })));
}

/** Suggest each column name. In a list field, append it to the names already entered. */
function suggestColumns(field) {
  const start = field.hasAttribute("data-many") ? field.value.replace(/[^,]*$/, "") : "";
  const names = [...document.querySelector("#columns").children].map((option) => option.value);
  field.list.replaceChildren(...names.map((name) => createElement("option", { value: start + name })));
}

if (settings) {
  for (const name of ["input", "focusin"]) {
    settings.addEventListener(name, ({ target }) => target.list && suggestColumns(target));
  }
  settings.addEventListener("change", ({ target }) => {
    const affectsParsing = target.name === "file" || target.closest("[data-reading]");
    if (affectsParsing && !target.list && settings.elements.file.files[0]) fetchColumns().catch(() => {});
  });
  document.querySelector("#clear").addEventListener("click", () => {
    for (const field of settings.querySelectorAll(".field :is(input, select)")) field.value = "";
    showActiveSettings();
  });
  // After Back, a browser restores the form's values asynchronously and without an event.
  setInterval(showActiveSettings, 200);
  showActiveSettings();
}

// A link to a field expands its sections, and may set its value.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#set-']");
  const field = link && document.getElementById(link.hash.slice(1));
  if (!field) return;
  event.preventDefault();
  const { value } = link.dataset;
  const others = field.hasAttribute("data-many") ? field.value.split(",").filter(Boolean) : [];
  if (value) field.value = [...new Set([...others, ...value.split(",")])].join(",");
  expandAncestors(field);
  field.focus();
  field.scrollIntoView({ block: "center" });
});
