/* A rollback of two engines from version 2 to version 1, racing with restarts and a catch-up.
 *
 * The trainer offers version 2 to any engine that restarts, and calls `watch` on both engines often
 * enough to keep its lease. A `watch` call or its answer may be lost or repeated. An engine may
 * refuse to pause, as it does when a pin stays open.
 *
 * Each -DWITHOUT_... flag removes one safeguard, and Spin must then find a violation.
 */

#define NOTHING 0

byte serves[2] = 2;
bit holds_previous[2] = 1;
bit is_overridden[2];     /* VersionOrder::overrides */
bit is_restaged[2];
bit is_held[2];
bit is_unacknowledged[2]; /* WatchLease */
bit has_restarted[2];

/* The trainer's CatchUpPolicy, and the engine statuses that are on their way to it */
bit shows_override[2];
bit lacks[2];
bit knows_override[2];
bit is_staged[2];

bit has_returned;         /* the command has reported success */
bit has_failed;

#define IS_REPLACED (knows_override[0] || knows_override[1])

proctype Engine(bit e) {
end:
  do
  /* Coordinator::watch */
  :: d_step { shows_override[e] = is_overridden[e]; lacks[e] = (serves[e] == NOTHING) }
  /* HealthMonitor::poll_engine records the answer. */
#ifdef WITHOUT_MEMORY_OF_ROLLBACKS
  :: d_step { knows_override[e] = shows_override[e] }
#else
  :: d_step { shows_override[e] -> knows_override[e] = 1 }
#endif
  /* WatchLease::renew gets the acknowledgement. */
  :: d_step { shows_override[e] && knows_override[e] -> is_unacknowledged[e] = 0 }
  /* CatchUp::run stages, and asks again before it commits. */
  :: d_step { lacks[e] && !IS_REPLACED && !is_overridden[e] -> is_staged[e] = 1 }
  :: d_step { is_staged[e] && !IS_REPLACED && !is_overridden[e] && !is_held[e] ->
       assert(!has_returned);   /* a version that was rolled back never returns */
       serves[e] = 2; is_staged[e] = 0; holds_previous[e] = 0; is_restaged[e] = 0 }
  :: d_step {
       serves[e] = NOTHING; holds_previous[e] = 0; is_overridden[e] = 0; is_restaged[e] = 0;
       is_held[e] = 0; is_staged[e] = 0; has_restarted[e] = 1 }
  od
}

/* Coordinator::restage */
inline restage(e) {
  if
  :: d_step { holds_previous[e] -> is_restaged[e] = 1 }
  :: has_failed = 1
  fi
}

/* Coordinator::hold */
inline hold(e) {
  if
  :: d_step { is_restaged[e] -> is_held[e] = 1 }
  :: has_failed = 1
  fi
}

/* Coordinator::rollback. A call that is lost is repeated. */
inline commit(e) {
  if
#ifdef WITHOUT_HOLDING
  :: has_failed = 1
  :: d_step { is_restaged[e] ->
#else
  :: d_step { !is_held[e] -> has_failed = 1 }
  :: d_step { is_held[e] ->
#endif
       serves[e] = 1; is_overridden[e] = 1; is_held[e] = 0; is_restaged[e] = 0;
       is_unacknowledged[e] = 1 }
  fi
}

/* WatchLease::await_acknowledgement */
inline await_acknowledgement(e) {
#ifdef WITHOUT_ACKNOWLEDGEMENT
  skip
#else
  if
  :: !is_unacknowledged[e]
  :: d_step { is_unacknowledged[e] && has_restarted[e] -> has_failed = 1 }
  fi
#endif
}

/* cli/rollback.cc */
proctype Command() {
  restage(0); restage(1);
#ifndef WITHOUT_HOLDING
  if :: !has_failed -> hold(0); hold(1) :: else fi;
#endif
  if
  :: has_failed -> d_step { is_held[0] = 0; is_held[1] = 0 }   /* Coordinator::abort */
  :: else -> commit(0); commit(1); await_acknowledgement(0); await_acknowledgement(1)
  fi;
  /* Unless an engine has restarted, the command has changed both engines or neither. */
  d_step {
    assert(has_restarted[0] || has_restarted[1] || serves[0] == serves[1]);
    has_returned = !has_failed
  }
}

init {
  atomic { run Engine(0); run Engine(1); run Command() }
}
