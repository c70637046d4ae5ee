// Runs before MLflow's UI. That keeps its mode and each experiment's view in the browser's local storage, but shows a
// link's view only once, and saves nothing while it does.

const SHARE_KEY = "viewStateShareKey";
const COLUMN_FIELDS = ["selectedColumns", "columnOrder", "columnWidths"];
// The UI adds these to the address, and ignores a link's view once they are there.
const FACETS = ["searchFilter", "orderByKey", "orderByAsc", "startTime", "lifecycleFilter", "modelVersionFilter",
  "datasetsFilter"];

const read = (key) => JSON.parse(localStorage.getItem(key));
const write = (key, value) => localStorage.setItem(key, JSON.stringify(value));
const same = (first, second) => JSON.stringify(first) === JSON.stringify(second);

function setDefault(key, value) {
  if (read(key) === null) write(key, value);
}

// Makes the preset's columns the user's own, unless they have chosen others.
function offerColumns(experiment, preset) {
  const key = `MLflowLocalStorage-1.1-ExperimentPage-${JSON.stringify([experiment])}-ReactComponentState`;
  const offeredKey = `recbench.columns.${experiment}`;
  const own = read(key), offered = read(offeredKey);
  const untouched = !own || (offered
    ? COLUMN_FIELDS.every((field) => same(own[field], offered[field]))
    : (own.selectedColumns ?? []).every((column) => column.startsWith("attributes.")));
  if (!untouched) return;
  const columns = Object.fromEntries(COLUMN_FIELDS.map((field) => [field, preset[field]]));
  write(key, { ...own, ...columns });
  write(offeredKey, columns);
}

function address() {
  const [path, ...rest] = location.hash.split("?");
  const query = new URLSearchParams(rest.join("?"));
  return { path, query, experiment: path.match(/^#\/experiments\/(\w+)/)?.[1], view: query.get(SHARE_KEY) ?? "" };
}

function keepViews(viewName, presets) {
  const isComparison = ({ view }) => view.startsWith(`${viewName}-`);

  function followLink() {
    const { path, query, experiment, view } = address();
    if (view === viewName && experiment in presets) {
      query.delete(SHARE_KEY);  // The list is then the user's own, whose changes the UI saves.
    } else if (isComparison({ view })) {
      // It stays a shared view, so that its filter and its groups do not become those of the user's list.
      FACETS.forEach((facet) => query.delete(facet));
    } else {
      return;
    }
    write("mlflow.workflowType_v1", "machine_learning");
    history.replaceState(history.state, "", `${path}?${query}`);
  }

  setDefault("mlflow.workflowType_v1", "machine_learning");
  setDefault("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", true);  // Its panel would cover the figures.
  Object.entries(presets).forEach(([experiment, preset]) => offerColumns(experiment, preset));
  followLink();

  // Going back, or to a link in an open tab, loads no page.
  addEventListener("popstate", (event) => {
    const now = address();
    if (now.view === viewName || isComparison(now)) {
      event.stopImmediatePropagation();
      location.reload();
    }
  });
}
