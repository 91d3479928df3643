declare module '*.css';

declare module '@novnc/novnc' {
  export default class Rfb extends EventTarget {
    constructor(target: HTMLElement, url: string, options: { wsProtocols: string[] });
    scaleViewport: boolean;
    viewOnly: boolean;
    focusOnClick: boolean;
    background: string;
    focus(): void;
    disconnect(): void;
  }
}
