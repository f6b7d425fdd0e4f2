version: "2"
run:
  build-tags: [guest]
linters:
  enable: [errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam]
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
