// The coordinator's routes. docs/dashboards.md lists them.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, method = "GET") {
  const token = localStorage.getItem("token");
  if (!token) throw new Refusal("no token", 401);
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}` };
  const response = await fetch(`api/runs${path}`, { method, headers });
  if (!response.ok) throw new Refusal((await response.json()).error, response.status);
  return response;
}

function pathOf(id, leaf, query) {
  const search = query ? `?${new URLSearchParams(query)}` : "";
  return `/${encodeURIComponent(id)}${leaf ? `/${leaf}` : ""}${search}`;
}

export const listRuns = async (stopped) => (await call(`?stopped=${stopped}`)).json();
export const getJson = async (id, leaf, query) => (await call(pathOf(id, leaf, query))).json();
export const getText = async (id, leaf, query) => (await call(pathOf(id, leaf, query))).text();
export const act = (id, action) => call(pathOf(id, action), "POST");

export function save(name, parts) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
