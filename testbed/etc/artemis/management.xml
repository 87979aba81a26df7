<management-context xmlns="http://activemq.apache.org/schema">
  <authorisation>
    <allowlist>
      <entry domain="hawtio"/>
    </allowlist>
    <default-access>
      <access method="list*" roles="amq"/>
      <access method="get*" roles="amq"/>
      <access method="is*" roles="amq"/>
    </default-access>
    <role-access>
      <match domain="org.apache.activemq.artemis">
        <access method="*" roles="amq"/>
      </match>
    </role-access>
  </authorisation>
</management-context>
