// Only the browser knows the address that a proxy gives this page.
if (!location.pathname.endsWith("/")) {
  history.replaceState(null, "", location.pathname + "/" + location.search + location.hash);
}
const root = (location.origin + location.pathname).slice(0, -1).replaceAll("'", "%27");
for (const command of document.querySelectorAll("pre[data-root]")) {
  command.textContent = command.textContent.replace(
    `curl '${command.dataset.root}/`, () => `curl '${root}/`);
}
