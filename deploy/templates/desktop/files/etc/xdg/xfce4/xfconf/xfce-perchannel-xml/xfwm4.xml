<?xml version="1.0"?>
<!-- Without a GPU, compositing only costs time. One workspace keeps every window in sight. -->
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty">
    <property name="use_compositing" type="bool" value="false"/>
    <property name="workspace_count" type="int" value="1"/>
  </property>
</channel>
