    <!-- Only the most specific match applies, so each one repeats what "#" grants. -->
    <security-settings>
      <security-setting match="#">
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="send" roles="amq"/>
        <permission type="consume" roles="amq"/>
        <permission type="browse" roles="amq,observer,nonotify,nomanage"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
      <security-setting match="activemq.management">
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="send" roles="amq"/>
        <permission type="consume" roles="amq"/>
        <permission type="browse" roles="amq,observer,nonotify,nomanage"/>
        <permission type="manage" roles="amq,observer,nobrowse,nonotify"/>
      </security-setting>
      <security-setting match="activemq.management.brokerscope.#">
        <permission type="createAddress" roles="amq,observer,nobrowse,nonotify,nomanage"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq,observer,nobrowse,nonotify,nomanage"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="send" roles="amq,observer,nobrowse,nonotify,nomanage"/>
        <permission type="consume" roles="amq,observer,nobrowse,nonotify,nomanage"/>
        <permission type="browse" roles="amq,observer,nonotify,nomanage"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
      <security-setting match="activemq.notifications">
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq,observer,nobrowse,nomanage"/>
        <permission type="deleteNonDurableQueue" roles="amq,observer,nobrowse,nomanage"/>
        <permission type="send" roles="amq"/>
        <permission type="consume" roles="amq,observer,nobrowse,nomanage"/>
        <permission type="browse" roles="amq,observer,nonotify,nomanage"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
    </security-settings>
