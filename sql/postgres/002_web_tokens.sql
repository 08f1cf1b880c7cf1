-- Secrets are 256 random bits, so a plain SHA-256 keeps them safe.
CREATE TABLE web_tokens (
    token_id text PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    name text NOT NULL,
    tenants text[] CHECK (cardinality(tenants) > 0),  -- NULL is every tenant.
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);

-- What a browser's cookie stands for. It is good only while its token is.
CREATE TABLE web_sessions (
    digest bytea PRIMARY KEY,
    token_id text NOT NULL REFERENCES web_tokens ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
