# It needs the Secret that docs/deployment.md makes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [services.yaml, statefulset.yaml]
images:
  # Name the place that you pushed the image to.
  - name: brokerscope
    newName: brokerscope
    newTag: 0.1.0
