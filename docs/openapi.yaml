openapi: 3.1.0
info:
  title: A weightsync receiver
  version: "1"
  description: >
    The routes with which operators monitor an engine, verify its weights and roll them back. A
    version is the whole model at one training step. The other calls under /v1/weights/ are internal,
    and protocol.md describes them. Later releases may add fields.
paths:
  /health:
    get:
      summary: Whether the process is alive
      responses:
        "200":
          description: The process is alive.
          content:
            application/json:
              schema: { type: object, required: [alive], properties: { alive: { const: true } } }
  /ready:
    get:
      summary: Whether the engine should get requests
      responses:
        "200":
          description: The engine is ready for requests.
          content:
            application/json:
              schema: { type: object, required: [ready], properties: { ready: { const: true } } }
        "503": { $ref: "#/components/responses/Error" }
  /metrics:
    get:
      summary: The engine's metrics, for Prometheus
      responses:
        "200":
          description: The metrics, in Prometheus's text format.
          content: { text/plain: { schema: { type: string } } }
        "403": { $ref: "#/components/responses/Error" }
  /v1/weights:
    get:
      summary: What the engine serves
      security: [token: []]
      responses:
        "200":
          description: The engine's status.
          content: { application/json: { schema: { $ref: "#/components/schemas/Status" } } }
        "401": { $ref: "#/components/responses/Error" }
        "403": { $ref: "#/components/responses/Error" }
  /v1/weights/rollback:
    post:
      summary: Rolls back to the previous version, if the engine still holds it
      security: [token: []]
      description: If the body has a `version_id`, the call fails unless the previous version has that ID.
      requestBody: { $ref: "#/components/requestBodies/Call" }
      responses:
        "200":
          description: The version that is served now.
          content: { application/json: { schema: { $ref: "#/components/schemas/Version" } } }
        4XX: { $ref: "#/components/responses/Error" }
  /v1/weights/verify:
    post:
      summary: Hashes the served weights again, to detect changes
      security: [token: []]
      requestBody: { $ref: "#/components/requestBodies/Call" }
      responses:
        "200":
          description: The served step, and the tensors that have changed.
          content:
            application/json:
              schema:
                type: object
                required: [version, changed]
                properties:
                  version: { type: [integer, "null"] }
                  changed:
                    description: The tensors that have changed since they were committed. Those that vLLM has repacked are not checked.
                    type: array
                    items: { type: string }
        4XX: { $ref: "#/components/responses/Error" }
components:
  securitySchemes:
    token: { type: http, scheme: bearer, description: Needed if the engine has a token. }
  requestBodies:
    Call:
      required: true
      content:
        application/json:
          schema:
            type: object
            properties:
              timeout: { type: number, default: 60, description: The call's timeout in seconds. }
  responses:
    Error:
      description: >
        400: the body is malformed. 401: the token is missing or wrong. 403: the caller is a web page
        or another user. 408: the request arrived too slowly. 409: the call has failed. 413 and 431:
        the request is too large. 415: the body is not plain JSON. 503: the engine is not ready, or
        is busy.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [type, message]
                properties:
                  type: { enum: [error, mismatch, non_finite, engine, fenced, checkpoint, store] }
                  message: { type: string }
  schemas:
    Version:
      type: object
      required: [version, version_id]
      properties:
        version: { type: integer, description: The training step. }
        version_id: { type: string }
    Status:
      type: object
      required:
        [protocol, version, version_id, digest, state, ready, swap, workers, staged, previous,
         trainer, trainer_connected, last_update, last_error, totals]
      properties:
        protocol: { type: integer }
        version: { type: [integer, "null"], description: The served step. Null before the first version. }
        version_id: { type: [string, "null"] }
        digest: { type: [string, "null"], description: A checksum that is equal on engines with equal weights. }
        state: { enum: [serving, staging, swapping, broken] }
        ready: { type: boolean }
        swap: { enum: [flip, copy, in_place] }
        workers: { type: integer }
        staged:
          description: A version that has been received and verified, but is not served yet.
          oneOf: [{ $ref: "#/components/schemas/Version" }, { type: "null" }]
        previous:
          type: [object, "null"]
          required: [version, version_id, held]
          properties:
            version: { type: integer }
            version_id: { type: string }
            held: { type: boolean, description: Whether the engine still holds this version in memory for a rollback. }
        trainer:
          description: The last trainer that has sent a version.
          type: [object, "null"]
          required: [incarnation, run_id]
          properties:
            incarnation: { type: string }
            run_id: { type: string }
        trainer_connected: { type: boolean }
        rolled_back:
          description: If the last commit was a rollback, the version that it replaced.
          oneOf: [{ $ref: "#/components/schemas/Version" }, { type: "null" }]
        follow:
          description: Present only for an engine that follows a store, or a relay that follows a checkpoint folder.
          type: object
          required: [behind, awaited_step, error]
          properties:
            store: { type: string }
            folder: { type: string, description: In place of the store. }
            behind: { type: boolean, description: True if the newest version is not served. }
            versions_behind: { type: integer, description: How many of the store's versions follow the served one. }
            is_empty: { type: boolean, description: True until the engine has seen a version in the store. }
            awaited_step: { type: [integer, "null"], description: The step of the version that is being loaded. }
            error: { type: [string, "null"], description: Why that version cannot be served. }
        last_update:
          type: [object, "null"]
          required: [time, transport, pause_seconds]
          properties:
            time: { type: number, description: Seconds since 1970. }
            transport: { type: string }
            pause_seconds: { type: number }
        last_error: { type: [string, "null"] }
        totals:
          type: object
          required: [versions, rollbacks, failures, received_bytes, stage_seconds, pause_seconds]
          additionalProperties: { type: number }
