# A pool of workers. Each kind's folder names it, and labels it with the kind.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, scaling.yaml]
