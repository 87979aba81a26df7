# A JSON patch, because a strategic merge would drop one of the two ports that have the number 7946.
- { op: test, path: /spec/template/spec/containers/1/name, value: brokerscope }
- { op: test, path: /spec/template/spec/containers/1/env/5/name, value: BROKERSCOPE_BROKER_CAPTURE }
- { op: replace, path: /spec/template/spec/containers/1/env/5/value, value: wire }
# Keep the image's entry point. With allowPrivilegeEscalation: false, a binary that a shell starts
# does not get its file capability.
- { op: replace, path: /spec/template/spec/containers/1/image, value: brokerscope-wire }
- { op: add, path: /spec/template/spec/containers/1/securityContext/capabilities/add, value: [NET_RAW] }
# docs/deployment.md derives these.
- { op: replace, path: /spec/template/spec/containers/1/resources/requests/memory, value: 128Mi }
- { op: replace, path: /spec/template/spec/containers/1/resources/limits/memory, value: 384Mi }
