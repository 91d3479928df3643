rm /etc/xdg/autostart/*
printf 'WebBrowser=chromium\nTerminalEmulator=xfce4-terminal\nFileManager=thunar\n' \
  >/etc/xdg/xfce4/helpers.rc

# E2B's SDK looks for noVNC here, and programs written for it launch the browser by this name.
ln -s /usr/share/novnc /opt/noVNC
sed '/^MimeType=/d; $a NoDisplay=true' /usr/share/applications/chromium.desktop \
  >/usr/share/applications/google-chrome.desktop

# The port's own link leads to the live view.
echo '<meta http-equiv="refresh" content="0; url=vnc.html?autoconnect=1&amp;reconnect=1&amp;resize=scale">' \
  >/usr/share/novnc/index.html
