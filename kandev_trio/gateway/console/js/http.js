// The credential, and the HTTP routes.

import { browserStore, keyOf, tabStore } from "./storage.js";

const PATIENCE_MS = 40_000;

export class ApiError extends Error {
  constructor({ code, reason, message }) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.code = code;
    this.reason = reason;
  }
}

export const connectionLost = () => new ApiError({ code: "lost", message: "the connection was lost." });

export const credential = () => browserStore.get("token");

export function onCredentialFromAnotherTab(listener) {
  addEventListener("storage", (event) => event.key === keyOf("token") && listener());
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
  if (ticket === undefined) {
    tabStore.set("route", location.hash);
    return false;
  }
  // A tab that signs in again stays where it was.
  history.replaceState(null, "", `/${tabStore.get("route") ?? ""}`);
  try {
    browserStore.set("token", (await http("POST", "console/credential", ticket)).token);
    return false;
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    return error.code !== "lost";
  }
}
