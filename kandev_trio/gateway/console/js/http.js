// The credential, and the HTTP routes.

import { browserStore, keyOf } from "./storage.js";

const PATIENCE_MS = 40_000;

export class ApiError extends Error {
  constructor({ code, reason, message, fields }) {
    super(message);
    Object.assign(this, { code, reason, fields });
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
    response = await fetch(`api/v1/${path}`, {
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
