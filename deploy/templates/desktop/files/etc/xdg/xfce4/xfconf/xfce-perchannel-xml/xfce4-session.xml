<?xml version="1.0"?>
<!-- The window manager, then the desktop and the panel together. Nothing else is started. -->
<channel name="xfce4-session" version="1.0">
  <property name="general" type="empty">
    <property name="FailsafeSessionName" type="string" value="Lean"/>
  </property>
  <property name="sessions" type="empty">
    <property name="Lean" type="empty">
      <property name="IsFailsafe" type="bool" value="true"/>
      <property name="Count" type="int" value="3"/>
      <property name="Client0_Command" type="array"><value type="string" value="xfwm4"/></property>
      <property name="Client0_Priority" type="int" value="15"/>
      <property name="Client1_Command" type="array"><value type="string" value="xfdesktop"/></property>
      <property name="Client1_Priority" type="int" value="25"/>
      <property name="Client2_Command" type="array"><value type="string" value="xfce4-panel"/></property>
      <property name="Client2_Priority" type="int" value="25"/>
    </property>
  </property>
</channel>
