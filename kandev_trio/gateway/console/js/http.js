// The credential, and the HTTP routes.

const KEY = "kandev-trio.token";
const PATIENCE_MS = 40_000;

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.code = code;
  }
}

export const connectionLost = () => new ApiError({ code: "lost", message: "the connection was lost." });

// Unlike a cookie, local storage belongs to this port alone.
export const credential = () => localStorage.getItem(KEY);

export function onCredentialFromAnotherTab(listener) {
  addEventListener("storage", (event) => event.key === KEY && listener());
}

export async function http(method, path, bearer = credential()) {
  let response, body;
  try {
    response = await fetch(`/api/v1/${path}`, {
      method,
      headers: { authorization: `Bearer ${bearer}` },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    body = await response.json();
  } catch {
    throw connectionLost();
  }
  if (!response.ok) throw new ApiError(body);
  return body;
}

/** Trade the URL's ticket, if it has one, for the credential. Return whether it was refused. */
export async function redeemTicket() {
  const ticket = location.hash.match(/^#ticket=(.*)/)?.[1];
  if (ticket === undefined) return false;
  history.replaceState(null, "", "/");
  try {
    localStorage.setItem(KEY, (await http("POST", "console/credential", ticket)).token);
    return false;
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    return true;
  }
}
