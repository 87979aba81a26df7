    <address-settings>
      <!-- The values that `artemis create` writes. Narrower matches inherit them. -->
      <address-setting match="#">
        <dead-letter-address>DLQ</dead-letter-address>
        <expiry-address>ExpiryQueue</expiry-address>
        <redelivery-delay>0</redelivery-delay>
        <message-counter-history-day-limit>10</message-counter-history-day-limit>
        <address-full-policy>PAGE</address-full-policy>
        <auto-create-queues>true</auto-create-queues>
        <auto-create-addresses>true</auto-create-addresses>
        <auto-delete-queues>false</auto-delete-queues>
        <auto-delete-addresses>false</auto-delete-addresses>
        <page-size-bytes>10M</page-size-bytes>
        <max-size-bytes>-1</max-size-bytes>
        <max-size-messages>-1</max-size-messages>
        <max-read-page-messages>-1</max-read-page-messages>
        <max-read-page-bytes>20M</max-read-page-bytes>
        <!-- Not written by `artemis create`: 0 in a cluster, otherwise the default. -->
        <redistribution-delay>@REDISTRIBUTION_DELAY@</redistribution-delay>
      </address-setting>
      <address-setting match="limited.#">
        <max-size-messages>1000</max-size-messages>
      </address-setting>
      <address-setting match="paged.#">
        <max-size-bytes>20000</max-size-bytes>
        <page-size-bytes>10000</page-size-bytes>
      </address-setting>
      <address-setting match="poison.#">
        <max-delivery-attempts>2</max-delivery-attempts>
      </address-setting>
    </address-settings>
    <addresses>
      <address name="DLQ">
        <anycast><queue name="DLQ"/></anycast>
      </address>
      <address name="ExpiryQueue">
        <anycast><queue name="ExpiryQueue"/></anycast>
      </address>
    </addresses>
