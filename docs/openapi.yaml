openapi: 3.1.0
info:
  title: A weightsync receiver
  version: "1"
  description: >
    The routes for operators. The other calls under /v1/weights/ are between trainer and engine, and
    protocol.md has them. Later releases may add fields.
paths:
  /health:
    get:
      summary: Whether the process lives
      responses:
        "200":
          description: It does.
          content:
            application/json:
              schema: { type: object, required: [alive], properties: { alive: { const: true } } }
  /ready:
    get:
      summary: Whether the engine should get requests
      responses:
        "200":
          description: It should.
          content:
            application/json:
              schema: { type: object, required: [ready], properties: { ready: { const: true } } }
        "503": { $ref: "#/components/responses/Error" }
  /metrics:
    get:
      summary: The engine's figures, for Prometheus
      responses:
        "200":
          description: In the text format.
          content: { text/plain: { schema: { type: string } } }
        "403": { $ref: "#/components/responses/Error" }
  /v1/weights:
    get:
      summary: What the engine serves
      security: [token: []]
      responses:
        "200":
          description: Its status.
          content: { application/json: { schema: { $ref: "#/components/schemas/Status" } } }
        "401": { $ref: "#/components/responses/Error" }
        "403": { $ref: "#/components/responses/Error" }
  /v1/weights/rollback:
    post:
      summary: Goes back to the previous version, if the engine still holds it
      security: [token: []]
      description: With a `version_id` in the body, it fails unless that is the previous version's.
      requestBody: { $ref: "#/components/requestBodies/Call" }
      responses:
        "200":
          description: The version that is served now.
          content: { application/json: { schema: { $ref: "#/components/schemas/Version" } } }
        4XX: { $ref: "#/components/responses/Error" }
  /v1/weights/verify:
    post:
      summary: Hashes the served weights anew
      security: [token: []]
      requestBody: { $ref: "#/components/requestBodies/Call" }
      responses:
        "200":
          description: What was found.
          content:
            application/json:
              schema:
                type: object
                required: [version, changed]
                properties:
                  version: { type: [integer, "null"] }
                  changed:
                    description: The tensors that have changed since they were committed.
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
              timeout: { type: number, default: 60, description: In seconds. }
  responses:
    Error:
      description: >
        400, a malformed body; 401, no right token; 403, a web page or another user; 408, too slow;
        409, the call has failed; 413 and 431, too large; 415, not plain JSON; 503, not ready or busy.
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
                  type: { enum: [error, mismatch, non_finite, engine, fenced, checkpoint] }
                  message: { type: string }
  schemas:
    Version:
      type: object
      required: [version, version_id]
      properties:
        version: { type: integer, description: The step. }
        version_id: { type: string }
    Status:
      type: object
      required:
        [protocol, version, version_id, digest, state, ready, swap, workers, staged, previous,
         trainer, trainer_connected, last_update, last_error, totals]
      properties:
        protocol: { type: integer }
        version: { type: [integer, "null"], description: The step. Null before the first. }
        version_id: { type: [string, "null"] }
        digest: { type: [string, "null"], description: Equal on engines with equal weights. }
        state: { enum: [serving, staging, swapping, broken] }
        ready: { type: boolean }
        swap: { enum: [flip, copy, in_place] }
        workers: { type: integer }
        staged:
          description: A version that waits for its commit.
          oneOf: [{ $ref: "#/components/schemas/Version" }, { type: "null" }]
        previous:
          type: [object, "null"]
          required: [version, version_id, held]
          properties:
            version: { type: integer }
            version_id: { type: string }
            held: { type: boolean, description: Whether a rollback needs no transfer. }
        trainer:
          description: The last trainer that has sent a version.
          type: [object, "null"]
          required: [incarnation, run_id]
          properties:
            incarnation: { type: string }
            run_id: { type: string }
        trainer_connected: { type: boolean }
        rolled_back:
          description: The version that the last commit has rolled back.
          oneOf: [{ $ref: "#/components/schemas/Version" }, { type: "null" }]
        follow:
          description: Only from a relay that follows a folder.
          type: object
          required: [folder, behind, awaited_step, error]
          properties:
            folder: { type: string }
            behind: { type: boolean, description: Whether the newest checkpoint is not served. }
            awaited_step: { type: [integer, "null"], description: The step of that checkpoint. }
            error: { type: [string, "null"], description: Why the relay cannot serve it. }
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
