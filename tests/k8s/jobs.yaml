# Each container calls out as its first act, and fails unless it gets the statuses that it names.
apiVersion: v1
kind: List
items:
  - apiVersion: batch/v1
    kind: Job
    metadata: {namespace: shop, name: whole}
    spec:
      backoffLimit: 0
      template:
        metadata: {labels: {guard: whole}}
        spec:
          restartPolicy: Never
          containers:
            - {name: main, image: &image "localhost/function:devel", args: [expect, &free "http://10.96.0.13/ok", "200", "429"]}
  - apiVersion: batch/v1
    kind: Job
    metadata: {namespace: shop, name: partly}
    spec:
      backoffLimit: 0
      template:
        metadata: {labels: {guard: partly}}
        spec:
          restartPolicy: Never
          initContainers:
            - {name: setup, image: *image, args: [expect, *free, "429"]}
          containers:
            - {name: main, image: *image, args: [expect, *free, "429"]}
            - {name: exempt, image: *image, args: [expect, *free, "200"]}
