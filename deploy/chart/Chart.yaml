apiVersion: v2
name: pgpin
description: A PostgreSQL connection proxy that shares backends without breaking advisory locks, SET or LISTEN
type: application
version: 0.2.0
appVersion: "0.2.0"
# For the sleep in preStop.
kubeVersion: ">=1.30.0-0"
keywords: [postgres, pgbouncer, pooler, proxy]
