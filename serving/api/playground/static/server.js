// HTTP client. URLs are relative, so the page also works behind a proxy that adds a path prefix.

export const baseUrl = new URL(".", location).href.replace(/\/$/, "");

export const savedKey = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
};

export class ServerError extends Error {
  constructor(body) {
    super(body.message);
    this.body = body;
  }
}

export async function sendRequest(path, { body, signal, key = savedKey.get() } = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(baseUrl + path, { method: body ? "POST" : "GET", headers, body, signal }).catch(throwNetworkError);
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null); // a proxy may return HTML
  throw new ServerError(errorBody?.error ?? { message: `The server answered ${response.status}.` });
}

// Yields each server-sent event as [name, JSON text], up to and including the result.
export async function* streamGeneration(body, signal) {
  const reader = (await sendRequest("/v1/generate", { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (;;) {
    const { value, done } = await reader.read().catch(throwNetworkError);
    if (done) throw new Error("The stream ended before its result.");
    const blocks = (buffer + value).split("\n\n");
    buffer = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^event: (\w+)\ndata: (.*)$/s);
      if (name === "error") throw new ServerError(JSON.parse(data).error);
      yield [name, data];
      if (name === "result") return;
    }
  }
}

function throwNetworkError(error) {
  throw error.name === "AbortError" ? error : new ServerError({ message: `The server at ${baseUrl} cannot be reached.` });
}
