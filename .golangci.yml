version: "2"

run:
  timeout: 15m

linters:
  default: none
  enable:
    - bidichk
    - copyloopvar
    - durationcheck
    - errcheck
    - errorlint
    - forbidigo
    - gocheckcompilerdirectives
    - govet
    - ineffassign
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - staticcheck
    - unconvert
    - unused
    - usestdlibvars
    - wastedassign
  settings:
    errorlint:
      # %v is how a cause is kept out of an error's API.
      errorf: false
    forbidigo:
      forbid:
        - pattern: '^(t|b|tb|f)\.Skip(f|Now)?$'
          msg: a missing tool or privilege must fail the test
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
    rules:
      # A fixture's failed write shows in the assertion that follows it.
      - path: (_test\.go$|^tests/)
        linters: [errcheck]

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
