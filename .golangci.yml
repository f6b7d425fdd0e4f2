version: "2"
run:
  build-tags: [guest]
linters:
  enable: [depguard, errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam]
  settings:
    # The layers of docs/architecture.md. Each rule keeps a layer from the packages below it, so a
    # new package is a leaf until it is given a place here. Tests may import anything.
    depguard:
      rules:
        api:
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*"]
          deny:
            - {pkg: monarch_rdma/bindings, desc: it is the top layer}
            - {pkg: monarch_rdma/pkg/rdma, desc: only the bindings are above the API}
            - {pkg: monarch_rdma/internal/replica, desc: only the API is above replicas}
            - {pkg: monarch_rdma/internal/plan, desc: only the API starts transfers}
            - {pkg: monarch_rdma/internal/atomics, desc: only the API starts transfers}
            - {pkg: monarch_rdma/internal/inbox, desc: only the API starts transfers}
        sessions:
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*", "!**/internal/replica/*"]
          deny:
            - {pkg: monarch_rdma/internal/session, desc: only replicas and the API are above model sessions}
        models:
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*", "!**/internal/{replica,session,model}/*"]
          deny:
            - {pkg: monarch_rdma/internal/model, desc: &models transfers know nothing of models}
            - {pkg: monarch_rdma/internal/shard, desc: *models}
            - {pkg: monarch_rdma/internal/gate, desc: *models}
        pure-logic:
          files: ["**/internal/{model,shard,gate,chain,delta}/*", "!$test"]
          list-mode: lax
          allow: [monarch_rdma/internal/fault, monarch_rdma/internal/shard, monarch_rdma/internal/stride, monarch_rdma/internal/wire]
          deny:
            - {pkg: monarch_rdma/, desc: &pure the logic of models does no I/O}
            - {pkg: net, desc: *pure}
            - {pkg: os, desc: *pure}
        one-transfer:
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*", "!**/internal/{session,elements,plan,atomics,inbox}/*"]
          deny:
            - {pkg: monarch_rdma/internal/claim, desc: &transfer only what starts a transfer may use its parts}
            - {pkg: monarch_rdma/internal/counter, desc: *transfer}
            - {pkg: monarch_rdma/internal/route, desc: *transfer}
            - {pkg: monarch_rdma/internal/stage, desc: *transfer}
            - {pkg: monarch_rdma/internal/transfer, desc: *transfer}
        transports:
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*"]
          deny:
            - {pkg: monarch_rdma/pkg/ipc, desc: &transports use a transport through package transport}
            - {pkg: monarch_rdma/pkg/shm, desc: *transports}
            - {pkg: monarch_rdma/pkg/tcp, desc: *transports}
        verbs: # whose devices and options the router needs
          files: ["${base-path}/{internal,pkg}/**", "!$test", "!**/pkg/rdma/*", "!**/internal/route/*"]
          deny:
            - {pkg: monarch_rdma/pkg/verbs$, desc: *transports}
        leaves:
          files:
            - "${base-path}/internal/**"
            - "!$test"
            - "!**/internal/{replica,session,elements,plan,atomics,inbox,claim,counter,route,stage,transfer,transport}/*"
          deny:
            - {pkg: monarch_rdma/internal/link, desc: &leaves a leaf imports only leaves}
            - {pkg: monarch_rdma/internal/region, desc: *leaves}
            - {pkg: monarch_rdma/internal/transport, desc: *leaves}
  exclusions:
    rules:
      # An errno straight from a system call is never wrapped.
      - linters: [errorlint]
        path: internal/(sock|ceiling)/
      # cgo's own expansion of a call.
      - linters: [gocritic]
        path: (pkg/verbs/internal/ibv|internal/cuda)/
        text: dupSubExpr
      # The Child's methods are exported only for net/rpc.
      - linters: [revive]
        path: _test\.go
        text: (exported|empty-block)
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
