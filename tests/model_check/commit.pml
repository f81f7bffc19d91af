/* The commit protocol: two trainers, and two engines of two workers each.
 *
 * Trainer 2 started after trainer 1. Each sends one version, numbered like the trainer, and needs
 * both engines. A call that has been sent may arrive at any later time, any number of times, or
 * never. That covers lost, late, reordered and repeated calls, and a trainer that dies or freezes.
 * Worker 0 is in the coordinator's process, so only the calls to worker 1 cross a socket. The
 * coordinator may time out at any step. Once in a run, an engine restarts, or its worker 1 dies.
 *
 * Each -DWITHOUT_... flag removes one safeguard, and Spin must then find a violation.
 */

#define ATTEMPTS 2

#define IDLE 0
#define STAGE 1
#define PAUSE 2
#define SWAP 3
#define RESUME 4

#define KEEPS_WEIGHTS 1
#define INVALIDATES 2

typedef Worker {   /* server_side/worker/worker.h, swap/swapper.h and swap/gate.h */
  unsigned attempt : 2;
  unsigned last_aborted : 2;
  unsigned answered : 3;   /* the step of the current attempt that the worker has answered */
  unsigned staged : 2;
  unsigned serves : 2;
  bit closed;
  bit touched;
  bit invalid;
  bit dead
};

typedef Attempt {   /* the calls that the coordinator has sent to its workers */
  unsigned version : 2;
  unsigned step : 3;
  unsigned ending : 2   /* if aborted: whether that keeps the weights or invalidates them */
};

typedef Engine {   /* server_side/coordinator/coordinator.h and swap/sessions.h */
  unsigned holder : 2;
  unsigned committed : 2;
  unsigned attempt : 2;
  bit pending;
  bit ended[3];   /* by trainer: its session has ended */
  Attempt sent[ATTEMPTS + 1];
  Worker worker[2]
};

Engine engine[2];
byte staged_on[3];   /* by trainer: a bit for each engine that has answered `stage` */
bit commit_sent[3];
bit has_crashed;

#define E engine[e]
#define NOW E.sent[E.attempt]
#define W(w) E.worker[w]
#define GRANTS_PINS(e, w) \
  (!engine[e].worker[w].closed && !engine[e].worker[w].invalid && !engine[e].worker[w].dead)
#define IS_WHOLE(e) \
  (!(GRANTS_PINS(e, 0) && GRANTS_PINS(e, 1)) || engine[e].worker[0].serves == engine[e].worker[1].serves)
#define ALL_ANSWERED(call) (E.pending && NOW.step == call && W(0).answered == call && W(1).answered == call)

/* Swapper::abort_update */
inline reopen(w, invalidates) {
#ifndef WITHOUT_INVALIDATION
  W(w).invalid = W(w).invalid || W(w).touched || invalidates;
#endif
  W(w).closed = 0; W(w).touched = 0; W(w).staged = 0
}

/* Worker::begin_step, and then Worker::stage, pause, swap_in or resume */
inline take_step(w, nth, call) {
  if
#ifndef WITHOUT_ATTEMPT_NUMBERS
  :: nth <= W(w).last_aborted || nth < W(w).attempt -> skip
#endif
  :: else ->
    if
    :: nth != W(w).attempt -> W(w).attempt = nth; reopen(w, W(w).closed)
    :: else
    fi;
    done = 1;
    if
    :: call == STAGE -> W(w).staged = E.sent[nth].version
    :: call == PAUSE -> W(w).closed = 1
    :: call == SWAP && W(w).closed && W(w).staged ->
      W(w).serves = W(w).staged; W(w).staged = 0; W(w).touched = 1; W(w).invalid = 0
    :: call == SWAP && !(W(w).closed && W(w).staged) -> reopen(w, 1); done = 0
    :: call == RESUME && W(w).touched -> W(w).closed = 0; W(w).touched = 0
    :: call == RESUME && !W(w).touched -> done = 0
    fi;
    if
    :: done && E.pending && nth == E.attempt && call == NOW.step -> W(w).answered = call
    :: else
    fi;
    done = 0
  fi
}

/* Worker::abort_update */
inline take_abort(w, nth) {
  if :: nth > W(w).last_aborted -> W(w).last_aborted = nth :: else fi;
  if :: nth >= W(w).attempt -> reopen(w, E.sent[nth].ending == INVALIDATES) :: else fi
}

/* WorkerGroup::ask */
inline ask(call) {
  NOW.step = call; W(0).answered = IDLE; W(1).answered = IDLE;
  take_step(0, E.attempt, call)
}

/* Coordinator::abort_update, and the end of the session in Coordinator::update */
inline abort_update() {
  E.pending = 0; E.ended[NOW.version] = 1; W(0).answered = IDLE; W(1).answered = IDLE;
  NOW.ending = (NOW.step >= SWAP -> INVALIDATES : KEEPS_WEIGHTS);
  take_abort(0, E.attempt)
}

#ifdef WITHOUT_FENCING
#define IS_ADMITTED(t) true
#else
#define IS_ADMITTED(t) (t >= E.holder)   /* Sessions::check */
#endif

/* Coordinator::activate and Coordinator::stage. A repeated call finds no data, and so fails. */
#define STAGE_ARRIVES(t) \
  :: d_step { !E.ended[t] && IS_ADMITTED(t) && E.attempt < ATTEMPTS && !(E.pending && NOW.step >= PAUSE) -> \
       E.holder = t; \
       if :: E.pending -> abort_update() :: else fi; \
       if \
       :: E.ended[t] || E.committed == t -> E.ended[t] = 1 \
       :: else -> E.attempt++; E.pending = 1; NOW.version = t; ask(STAGE) \
       fi } \
  :: d_step { !E.ended[t] && IS_ADMITTED(t) && E.holder != t -> E.holder = t }

/* Coordinator::commit, which checks the session and what is staged */
#define COMMIT_ARRIVES(t) \
  :: d_step { commit_sent[t] && !E.ended[t] && IS_ADMITTED(t) && ALL_ANSWERED(STAGE) && NOW.version == t -> \
       ask(PAUSE) }

#define CALLS_OF_ATTEMPT_ARRIVE(nth) \
  :: d_step { !W(1).dead && E.sent[nth].step >= STAGE -> take_step(1, nth, STAGE) } \
  :: d_step { !W(1).dead && E.sent[nth].step >= PAUSE -> take_step(1, nth, PAUSE) } \
  :: d_step { !W(1).dead && E.sent[nth].step >= SWAP -> take_step(1, nth, SWAP) } \
  :: d_step { !W(1).dead && E.sent[nth].step >= RESUME -> take_step(1, nth, RESUME) } \
  :: d_step { !W(1).dead && E.sent[nth].ending -> take_abort(1, nth) }

inline restart(w) {
  W(w).attempt = 0; W(w).last_aborted = 0; W(w).answered = IDLE; W(w).staged = 0; W(w).serves = 0;
  W(w).closed = 0; W(w).touched = 0; W(w).invalid = 0
}

inline forget(nth) { E.sent[nth].version = 0; E.sent[nth].step = IDLE; E.sent[nth].ending = 0 }

proctype Coordinator(bit e) {
  bit done;
end:
  do
  STAGE_ARRIVES(1)
  STAGE_ARRIVES(2)
  COMMIT_ARRIVES(1)
  COMMIT_ARRIVES(2)
  CALLS_OF_ATTEMPT_ARRIVE(1)
  CALLS_OF_ATTEMPT_ARRIVE(2)
  /* The answer to `stage` reaches the trainer. */
  :: d_step { ALL_ANSWERED(STAGE) -> staged_on[NOW.version] = staged_on[NOW.version] | (1 << e) }
  /* Coordinator::swap_in */
  :: d_step { ALL_ANSWERED(PAUSE) ->
       assert(staged_on[NOW.version] == 3);   /* no engine commits what another has not staged */
       assert(NOW.version > E.committed);     /* an engine never returns to an older version */
       ask(SWAP) }
  :: d_step { ALL_ANSWERED(SWAP) -> ask(RESUME) }
  :: d_step { ALL_ANSWERED(RESUME) ->
       E.committed = NOW.version; E.pending = 0; W(0).answered = IDLE; W(1).answered = IDLE }
  /* A timeout, a failure or `abort` */
  :: d_step { E.pending -> abort_update() }
  /* Gate::invalidate_at: worker 1 is paused, and the coordinator has gone silent. */
  :: d_step { W(1).closed -> reopen(1, 1) }
  /* Worker 1 dies. */
  :: d_step { !has_crashed -> has_crashed = 1; restart(1); W(1).dead = 1 }
  /* The engine restarts. Trainers connect again, and calls with the old workers' keys are lost. */
  :: d_step { !has_crashed ->
       has_crashed = 1; restart(0); restart(1); forget(1); forget(2);
       E.holder = 0; E.committed = 0; E.attempt = 0; E.pending = 0; E.ended[1] = 0; E.ended[2] = 0 }
  od
}

/* UpdateTransaction::deliver */
proctype Trainer(byte t) {
end:
#ifdef WITHOUT_STAGING_EVERYWHERE
  d_step { staged_on[t] != 0 -> commit_sent[t] = 1 }
#else
  d_step { staged_on[t] == 3 -> commit_sent[t] = 1 }
#endif
}

/* The workers of an engine never grant pins on two versions. */
proctype Client() {
end:
  d_step { !(IS_WHOLE(0) && IS_WHOLE(1)) -> assert(IS_WHOLE(0) && IS_WHOLE(1)) }
}

init {
  atomic { run Coordinator(0); run Coordinator(1); run Trainer(1); run Trainer(2); run Client() }
}
