# Example alert rules for Prometheus. They assume a scrape job named pgpin. The cures are in docs/runbook.md.
groups:
  - name: pgpin
    rules:
      - alert: PgpinDown
        expr: up{job="pgpin"} == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "pgpin on {{ $labels.instance }} does not answer"

      - alert: PgpinCannotReachPostgres
        expr: increase(pgpin_failed_dials_total[2m]) > 0 and on (instance, database, user) pgpin_backends{state="free"} == 0
        for: 3m
        labels: { severity: page }
        annotations:
          summary: "Connections to {{ $labels.database }} as {{ $labels.user }} keep failing"
          description: "SHOW HOSTS and the status page have the reason."

      - alert: PgpinPoolIsFull
        expr: increase(pgpin_timeouts_total{timeout="queue"}[5m]) > 0
        labels: { severity: page }
        annotations:
          summary: "Clients of {{ $labels.database }} as {{ $labels.user }} got no backend in time"
          description: "SHOW ACTIVITY says who has the backends, and SHOW QUERIES what they have spent their time on."

      - alert: PgpinQueueIsSlow
        expr: histogram_quantile(0.99, rate(pgpin_queue_wait_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.database }} as {{ $labels.user }} wait {{ $value | humanizeDuration }} for a backend"

      - alert: PgpinPoolIsMostlyHeldIdle
        expr: (pgpin_backends{state="held"} - ignoring (state) pgpin_pinned_backends) / pgpin_pool_size > 0.8
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Idle clients keep most backends of {{ $labels.database }} as {{ $labels.user }}"
          description: "SHOW PINS says why. In session mode this is normal."

      - alert: PgpinLockMayBeStuck
        expr: >-
          pgpin_oldest_idle_lock_seconds > 900
          and on (instance, database)
          (increase(pgpin_refused_locks_total[15m]) > 0 or pgpin_lock_waiters > 0 or pgpin_blocked_clients > 0)
        labels: { severity: warning }
        annotations:
          summary: "A client of {{ $labels.database }} has sat on a lock for {{ $value | humanizeDuration }} while others want locks"
          description: "SHOW LOCKS names it. An elected leader looks the same."

      - alert: PgpinEndedIdleBlocker
        expr: increase(pgpin_timeouts_total{timeout=~"idle_blocker|idle_row_blocker"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "An idle transaction of {{ $labels.user }} blocked others in {{ $labels.database }}, and was ended"

      - alert: PgpinReplicaIsNotServing
        expr: pgpin_replica_serving == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Replica {{ $labels.replica }} is behind or unfit, so reads of {{ $labels.database }} go elsewhere"
          description: "SHOW HOSTS and the status page have its lag, or the reason."

      - alert: PgpinLostLease
        expr: increase(pgpin_lost_leases_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A link to {{ $labels.database }} was lost, and its client was disconnected"

      - alert: PgpinUnlockFromWrongConnection
        expr: increase(pgpin_foreign_unlocks_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.user }} unlocks on another connection than the one that locked"

      - alert: PgpinFoundStrayLock
        expr: increase(pgpin_audit_findings_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A free backend of {{ $labels.database }} held an advisory lock"
          description: "This is a bug in pgpin. Set ask_always = true, and report it."

      - alert: PgpinNearClientLimit
        expr: sum without (database, user) (pgpin_clients) / pgpin_max_clients > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "pgpin on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its limit on clients"
