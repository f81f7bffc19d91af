/* Fan-out: one version of two chunks passes along a chain of three replicas.
 *
 * Once in a run, a replica dies or stalls, or a chunk is damaged between two replicas. Any replica
 * may also give up on a peer that is only slow. Every replica that lives must stage the right version.
 * commit.pml goes on from there, as a staged version is the same wherever it has come from.
 *
 * Each -DWITHOUT_... flag removes one safeguard, and Spin must then find a violation.
 */

#define REPLICAS 3
#define CHUNKS 2

mtype = { RIGHT, WRONG, END };
mtype = { FROM_PEER, FROM_TRAINER, STAGED, FAILED };

/* The link into each replica, with the ChunkQueue before it, which never fills. The last is unused. */
chan link[REPLICAS + 1] = [(CHUNKS + 1) * (REPLICAS + 1)] of { mtype };
mtype state[REPLICAS];
bit holds_wrong[REPLICAS];
bit is_gone[REPLICAS];
bit has_faulted;

/* ForwardingSink::note_landed */
inline land(chunk) {
  count++;
  holds_wrong[r] = holds_wrong[r] || chunk == WRONG;
  if :: r + 1 < REPLICAS -> link[r + 1] ! chunk :: else fi
}

/* ForwardingSink::~ForwardingSink */
inline end_shipment() {
  if :: r + 1 < REPLICAS -> link[r + 1] ! END :: else fi
}

/* PeerLinks::Begin */
inline begin() {
#ifndef WITHOUT_NEW_STAGING
  count = 0; holds_wrong[r] = 0;
#endif
  skip
}

/* Swapper::stage. A wrong version from a peer is sent again, by the trainer and to this replica alone. */
inline verify() {
  assert(count == CHUNKS);   /* every byte has come exactly once */
#ifndef WITHOUT_VERIFYING
  holds_wrong[r] = 0;
#endif
  state[r] = STAGED
}

/* PeerLinks::receive and receive_from_peer */
proctype Replica(byte r) {
  byte count;   /* chunks in the staging */
  byte sent;    /* by the trainer */
  mtype chunk;
end:
  do
  :: atomic { state[r] == FROM_PEER && link[r] ? [chunk] ->
       link[r] ? chunk;
       if
       :: chunk != END -> land(chunk)
       :: chunk != END && !has_faulted -> has_faulted = 1; chunk = WRONG; land(chunk)
       :: chunk == END && count == CHUNKS -> end_shipment(); verify()
#ifdef WITHOUT_STARTING_AGAIN
       :: chunk == END && count != CHUNKS -> end_shipment(); state[r] = FAILED
#else
       :: chunk == END && count != CHUNKS -> end_shipment(); begin()
#endif
       fi }
#ifndef WITHOUT_FALLING_BACK
  /* The connection closes, or the stall timeout passes. */
  :: atomic { state[r] == FROM_PEER ->
       end_shipment();
       if
       :: count == CHUNKS -> verify()
       :: else -> begin(); state[r] = FROM_TRAINER
       fi }
#endif
  :: atomic { state[r] == FROM_TRAINER && sent < CHUNKS -> sent++; chunk = RIGHT; land(chunk) }
  :: atomic { state[r] == FROM_TRAINER && sent == CHUNKS -> end_shipment(); verify() }
  :: atomic { state[r] != STAGED && !has_faulted -> has_faulted = 1; is_gone[r] = 1; break }
  od
}

init {
  byte r;
  atomic {
    for (r : 0 .. REPLICAS - 1) {
      state[r] = (r == 0 -> FROM_TRAINER : FROM_PEER);
      run Replica(r)
    }
  }
  timeout;   /* nothing more can happen */
  for (r : 0 .. REPLICAS - 1) {
    assert(is_gone[r] || state[r] == STAGED);
    assert(is_gone[r] || !holds_wrong[r])
  }
}
