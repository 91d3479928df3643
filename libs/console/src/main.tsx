import '@xterm/xterm/css/xterm.css';
import './style.css';
import { render } from 'preact';
import { App } from './shell/app';
import { takeKeyFromLink } from './shell/key';

takeKeyFromLink();
render(<App />, document.body);
