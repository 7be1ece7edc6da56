// Talks to the daemon. A failure has a `status` if the daemon refused, and `isOffline` if it did not answer.

// No other key can be the daemon's, and a browser refuses to send some.
const KEY = /^[!-~]+$/;

let key = sessionStorage.getItem("key") ?? "";

export const hasKey = () => key !== "";

export function setKey(text) {
  key = text;
  sessionStorage.setItem("key", text);
}

const failure = (message, details) => Object.assign(new Error(message), details);
const offline = (cause) => failure("No answer came from the daemon.", { isOffline: true, cause });

function unreachable(cause) {
  throw offline(cause);
}

async function send(path, { body, method = body ? "POST" : "GET", signal }) {
  if (key && !KEY.test(key)) throw failure("That key cannot be sent.", { status: 401 });
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(unreachable);
  if (response.ok) return response;
  // A proxy's error is not in the daemon's form.
  const { error } = await response.json().catch(unreachable);
  throw failure(error?.message ?? response.statusText, { status: response.status });
}

export async function api(path, options = {}) {
  return (await send(path, options)).json().catch(unreachable);
}

// The chunks of a streamed chat.
export async function* chat(request, signal) {
  const response = await send("v1/chat/completions", { body: { ...request, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw offline();
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.message);
      yield chunk;
    }
  }
}
