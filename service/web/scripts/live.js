// Keeps the page's [data-live] parts up to date. They are morphed, not replaced, so that a click,
// the focus and a selection survive a refresh.

const REFRESH_MILLISECONDS = 1000;
// Preserve client-side state: checkboxes, expanded sections, pending forms and their messages.
const CALLBACKS = {
  beforeAttributeUpdated: (name) => !["checked", "open", "aria-busy"].includes(name),
  beforeNodeMorphed: (node) => node.nodeName !== "OUTPUT",
};

/** Resolve a path without the page URL's credentials, which fetch rejects. */
const resolveUrl = (path) => new URL(path, location.origin + location.pathname);

function showNotice(text) {
  const notice = document.querySelector("#notice");
  notice.hidden = !text;
  if (notice.textContent !== text) notice.textContent = text;
}

function showLocalTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString();
  }
}

async function refresh() {
  const headers = { Accept: "text/html, application/xhtml+xml", "X-Requested-With": "refresh" };
  const response = await fetch(resolveUrl(location.search), { headers }).catch(() => null);
  if (!response) return showNotice("The service doesn't answer. This page keeps trying.");
  if (response.status === 401) {
    return showNotice("The service's key has changed. Reload, and give the new one as the password.");
  }
  if (response.status === 404) return showNotice("This has been deleted.");
  if (!response.ok) return showNotice(`The service answered ${response.status}. This page keeps trying.`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  showNotice("");
  showLocalTimes(page);
  document.title = page.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const replacement = page.getElementById(part.id);
    if (replacement && !replacement.isEqualNode(part)) Idiomorph.morph(part, replacement, { callbacks: CALLBACKS });
  }
}

async function refreshPeriodically() {
  while (document.querySelector("[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (!document.hidden) await refresh().catch(() => {}); // a truncated response
  }
}

showLocalTimes(document);
refreshPeriodically();
