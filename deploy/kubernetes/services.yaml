# Gives each broker a name of its own, by which the other finds it.
apiVersion: v1
kind: Service
metadata:
  name: artemis
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: artemis }
  ports:
    - { name: messaging, port: 61616, targetPort: messaging }
---
# The agents join by this name. One whose broker is down is a member still, and reports that.
apiVersion: v1
kind: Service
metadata:
  name: brokerscope-cluster
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: artemis }
  ports:
    - { name: gossip, port: 7946, targetPort: gossip, protocol: UDP }
    - { name: link, port: 7946, targetPort: link }
    - { name: http, port: 7420, targetPort: brokerscope }
---
# The console and the API. Any member answers for all, also while its broker is down.
apiVersion: v1
kind: Service
metadata:
  name: brokerscope
spec:
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: artemis }
  ports:
    - { name: http, port: 7420, targetPort: brokerscope }
