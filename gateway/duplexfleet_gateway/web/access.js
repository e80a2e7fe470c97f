// The key that the user has entered, and what the gateway makes of it.

import { mintSecret, request } from "./client.js";

const STORED = "duplexfleet.key"; // For this tab only.

export const access = {
  key: sessionStorage.getItem(STORED) ?? "",
  role: null, // operator, client or none, once the gateway has said.
  tenant: "",

  async check(key = this.key) {
    const { role, tenant } = await request("/v1/caller", { key });
    Object.assign(this, { key, role, tenant });
    sessionStorage.setItem(STORED, key);
  },

  /** A WebSocket cannot tell a wrong key from a dead network, so the key is checked first. */
  async secret() {
    await this.check();
    if (this.role === "none") throw Object.assign(new Error(), { code: "unauthorized" });
    if (!this.key) return undefined;
    return this.key.startsWith("ek_") ? this.key : mintSecret({ key: this.key });
  },
};
