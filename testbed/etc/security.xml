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
        <permission type="browse" roles="amq,observer,tapper,nonotify,nomanage"/>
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
        <permission type="browse" roles="amq,observer,tapper,nonotify,nomanage"/>
        <permission type="manage" roles="amq,observer,tapper,nobrowse,nonotify"/>
      </security-setting>
      <security-setting match="activemq.management.brokerscope.#">
        <permission type="createAddress" roles="amq,observer,tapper,nobrowse,nonotify,nomanage"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq,observer,tapper,nobrowse,nonotify,nomanage"/>
        <permission type="deleteNonDurableQueue" roles="amq"/>
        <permission type="send" roles="amq,observer,tapper,nobrowse,nonotify,nomanage"/>
        <permission type="consume" roles="amq,observer,tapper,nobrowse,nonotify,nomanage"/>
        <permission type="browse" roles="amq,observer,tapper,nonotify,nomanage"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
      <security-setting match="activemq.notifications">
        <permission type="createAddress" roles="amq"/>
        <permission type="deleteAddress" roles="amq"/>
        <permission type="createDurableQueue" roles="amq"/>
        <permission type="deleteDurableQueue" roles="amq"/>
        <permission type="createNonDurableQueue" roles="amq,observer,tapper,nobrowse,nomanage"/>
        <permission type="deleteNonDurableQueue" roles="amq,observer,tapper,nobrowse,nomanage"/>
        <permission type="send" roles="amq"/>
        <permission type="consume" roles="amq,observer,tapper,nobrowse,nomanage"/>
        <permission type="browse" roles="amq,observer,tapper,nonotify,nomanage"/>
        <permission type="manage" roles="amq"/>
      </security-setting>
      <security-setting match="brokerscope.tap.#">
        <permission type="createNonDurableQueue" roles="amq,tapper"/>
        <permission type="send" roles="amq,tapper"/>
        <permission type="consume" roles="amq,tapper"/>
      </security-setting>
    </security-settings>
