# ../kubernetes with capture = "wire". The baseline and restricted Pod Security levels refuse it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes]
patches:
  - path: patch.yaml
    target: { kind: StatefulSet, name: artemis }
images:
  # Name the place that you pushed the Dockerfile's target wire to.
  - name: brokerscope-wire
    newName: brokerscope
    newTag: 0.1.0-wire
