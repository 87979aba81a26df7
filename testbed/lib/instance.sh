# shellcheck shell=bash
# Prints the configuration files that depend on the options of `artemis`.
# shellcheck disable=SC2154  # That script sets the variables.

# acceptor NAME PORT [PARAMETERS], with the parameters that `artemis create` chooses.
acceptor() {
  local buffers='tcpSendBufferSize=1048576;tcpReceiveBufferSize=1048576'
  local amqp='amqpMinLargeMessageSize=102400;amqpCredits=1000;amqpLowCredits=300'
  local openwire='supportAdvisory=false;suppressInternalManagementObjects=false'
  echo "<acceptor name=\"$1\">tcp://127.0.0.1:$2?$buffers;$amqp;$openwire${3:+;$3}</acceptor>"
}

acceptors() {
  local tls="sslEnabled=true;keyStorePath=tls/keys.p12;keyStorePassword=$STORE_PASSWORD;keyStoreAlias=server"
  local trust="needClientAuth=true;trustStorePath=tls/trust.p12;trustStorePassword=$STORE_PASSWORD"
  acceptor artemis "$port"
  [[ -z $tls_port ]] || acceptor tls "$tls_port" "$tls"
  [[ -z $mutual_tls_port ]] || acceptor mutual-tls "$mutual_tls_port" "$tls;$trust"
}

cluster() {
  [[ -n $peer_port ]] || return 0
  cat <<XML
<connectors>
      <connector name="self">tcp://127.0.0.1:$port</connector>
      <connector name="peer">tcp://127.0.0.1:$peer_port</connector>
    </connectors>
    <cluster-user>cluster</cluster-user>
    <cluster-password>cluster</cluster-password>
    <cluster-connections>
      <cluster-connection name="testbed">
        <connector-ref>self</connector-ref>
        <retry-interval>200</retry-interval>
        <message-load-balancing>ON_DEMAND</message-load-balancing>
        <max-hops>1</max-hops>
        <static-connectors><connector-ref>peer</connector-ref></static-connectors>
      </cluster-connection>
    </cluster-connections>
XML
}

ha_policy() {
  [[ -n $role ]] || return 0
  cat <<XML
<ha-policy>
      <shared-store><$role><failover-on-shutdown>true</failover-on-shutdown></$role></shared-store>
    </ha-policy>
XML
}

plugins() {
  $plugin || return 0
  cat <<XML
<broker-plugins>
      <broker-plugin class-name="org.apache.activemq.artemis.core.server.plugin.impl.NotificationActiveMQServerPlugin">
        <property key="SEND_DELIVERED_NOTIFICATIONS" value="true"/>
        <property key="SEND_EXPIRED_NOTIFICATIONS" value="true"/>
      </broker-plugin>
    </broker-plugins>
XML
}

broker_xml() {
  local data redistribution_delay=-1 connection_ttl=-1
  data=$(sed 's/&/\&amp;/g; s/</\&lt;/g' <<<"${store:-data}")
  [[ -z $peer_port ]] || redistribution_delay=0
  [[ $patient == false ]] || connection_ttl=600000
  cat <<XML
<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <name>broker-$port</name>
    <bindings-directory>$data/bindings</bindings-directory>
    <journal-directory>$data/journal</journal-directory>
    <paging-directory>$data/paging</paging-directory>
    <large-messages-directory>$data/large-messages</large-messages-directory>
    <!-- Unsynced writes outlive a killed process, which is the only crash that tests cause. -->
    <journal-type>MAPPED</journal-type>
    <journal-datasync>false</journal-datasync>
    <journal-pool-files>10</journal-pool-files>
    <max-redelivery-records>1</max-redelivery-records>
    <max-disk-usage>100</max-disk-usage>
    <message-expiry-scan-period>500</message-expiry-scan-period>
    <connection-ttl-override>$connection_ttl</connection-ttl-override>
    <acceptors>
      $(acceptors)
    </acceptors>
    $(cluster)
    $(ha_policy)
    $(plugins)
$(cat "$testbed/etc/security.xml")
$(sed "s/@REDISTRIBUTION_DELAY@/$redistribution_delay/" "$testbed/etc/addresses.xml")
  </core>
</configuration>
XML
}

web() {
  [[ -n $web_port ]] || return 0
  cat <<XML
<web path="web" rootRedirectLocation="console">
    <binding name="artemis" uri="http://127.0.0.1:$web_port">
      <app name="console" url="console" war="console.war"/>
    </binding>
  </web>
XML
}

bootstrap_xml() {
  cat <<XML
<broker xmlns="http://activemq.apache.org/schema">
  <jaas-security domain="activemq"/>
  <server configuration="\${artemis.URI.instance}/etc/broker.xml"/>
  $(web)
</broker>
XML
}

# Artemis 2.17 and 2.18 have other names in two files, and refuse the settings that came later.
rewrite_for_2_18() {
  sed -i.new 's/activemq.apache.org/activemq.org/; s/allowlist/whitelist/' etc/{bootstrap,management}.xml
  sed -i.new -E '/<(max-redelivery-records|max-size-messages|max-read-page-)/d' etc/broker.xml
  rm etc/*.new
}
