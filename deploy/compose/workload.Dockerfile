# The demo's callers and responders, on the JMS clients that ship with the broker.
FROM apache/activemq-artemis:2.40.0 AS artemis

FROM eclipse-temurin:17-jdk
WORKDIR /workload
COPY --from=artemis /opt/activemq-artemis/lib lib
COPY testbed/java/common testbed/java/workload src/
RUN javac -encoding UTF-8 -proc:none -cp 'lib/*' -d classes src/*.java
COPY testbed/etc/demo.workload ./
USER 65532:65532
CMD ["sh", "-c", "exec java -Xmx256M -XX:+UseSerialGC -cp 'classes:lib/*' workload.Main --port 61616 <demo.workload"]
