<restrict>
  <cors>
    <allow-origin>*://127.0.0.1*</allow-origin>
    <strict-checking/>
  </cors>
</restrict>
